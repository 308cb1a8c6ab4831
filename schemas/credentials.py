"""Recognises credentials, by a variable's name or by a value's well-known form."""

import re
from collections.abc import Callable, Iterator, Mapping

_FORMS = (
    r"(?:hf|api_org)_[A-Za-z0-9]{20,}",  # Hugging Face
    r"gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}",
    r"gl(?:pat|dt|rt|ptt)-[\w-]{20,}(?:\.\w+)*",  # GitLab
    r"sk-(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|sk-[A-Za-z0-9]{20,}",  # OpenAI, Anthropic and their like
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",  # Stripe
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"AIza[\w-]{35}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}",  # Google
    r"xox[abeprs]-[\w-]{10,}|xapp-\d-[\w-]{10,}",  # Slack
    r"wandb_v1_\w{30,}|nvapi-[\w-]{30,}|dapi[0-9a-f]{32}|(?:gsk|r8|npm|xai)[_-][A-Za-z0-9]{30,}",
    r"pypi-AgE[\w-]{30,}|dckr_pat_[\w-]{20,}|tskey-[\w-]{20,}|AGE-SECRET-KEY-1\w{50,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",  # a JSON Web Token
)
# A match holds no quote, `$` or `;`, so hiding one from a reviewer does not hide what a script does.
_KNOWN = (
    rf"(?<![\w-])((?:{'|'.join(_FORMS)}))",
    r"(?<=:-)((?:" + "|".join(_FORMS) + "))",  # ${NAME:-default}
    r"PRIVATE KEY-----(?:\s|\\n)*((?:[A-Za-z0-9+/]{32,}(?:\s|\\n)+)*[A-Za-z0-9+/=]+)(?=(?:\s|\\n)*-----END)",
    r"://[\w.%+@-]{0,100}:([\w.%+~=!*,:@-]{1,500})@(?!sha256:)(?=[\w\[$])",  # a URL's password
    r"https://([0-9a-f]{32,64})@",
    r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})",
    r"\b(?:Bearer|Authorization: *(?:Basic|[Tt]oken)) +((?=[A-Za-z_-]{0,99}\d)[\w.+/=~-]{12,})",
    r"\bwandb login +(?:--relogin +)?([0-9a-f]{40})",
    r"[?&](?:sig|X-Amz-Signature|X-Goog-Signature)=([\w%+/=-]{16,})",
)
_NAMED = r"""(?<![\w-])([\w-]{3,60}=|--[\w-]{3,60} +)["']?(?=([\w.+/=~@%!-]{8,500})(?![^\s"';&|),\\]))"""
_ANY_URL_PASSWORD = r"://[^\s:/]{0,100}:([^\s/]{1,500})@(?!sha256:)"
_IN_JSON = r'"([\w-]{3,60})": *"([\w.+/=~-]{12,500})"'
_MARKERS = ("://", "=", '":', "_", "-", "AKIA", "ASIA", "AIza", "ya29", "dapi", "eyJ", "Bearer", "Authoriz", "wandb")

_PASSWORD = r"[A-Z]*PASS(?:WORD|WD|PHRASE)|(?<=_)(?:PASS(?!_(?:AT|K|RATE)(?:_|$))|PWD)"
_KEY = (
    r"(?:API|ACCESS|SECRET|PRIVATE|LICEN[CS]E|ENCRYPTION|SIGNING|MASTER|ACCOUNT|AUTH|APP|ADMIN|SUBSCRIPTION|DEPLOY|SSH"
    r"|WANDB|OPENAI|ANTHROPIC|HF|KAGGLE|COMET)_?KEYS?"
)
_ALWAYS = rf"(?:^|_)(?:{_PASSWORD}|{_KEY}|SECRET|CREDENTIALS?)(?:_|$)"
_AS_LAST_WORD = r"(?:TOKEN|SECRET|(?:^|_)(?:PAT|AUTH))$"
_IF_RANDOM = r"(?:^|_)(?:KEYS?|TOKENS?|SECRETS|PASS|CREDS|COOKIE|DSN)(?:_|$)"
_ABOUT_A_CREDENTIAL = (
    r"_(?:FILE|FILENAME|PATH|DIR|FOLDER|NAME|ARN|URL|URI|ENDPOINT|HOST|BUCKET|REGION|PROJECT|MODE|TYPE|METHOD|HEADER"
    r"|ENV|VAR|VERSION|LENGTH|LIMIT|TTL|TIMEOUT|ENABLED|REQUIRED|HELPER|PROVIDER|SOURCE|STDIN|(?<!ACCESS_KEY_)IDS?)$"
)
_ML_TERMS = (
    r"(?:^|_)(?:BOS|EOS|EOT|EOD|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|IMAGE|PLACEHOLDER|INITIALIZER|INSTANCE"
    r"|CLASS|TRIGGER|UNIQUE|CONCEPT|MODIFIER|RARE|THINK|ANSWER|MAX|MIN|NUM|PER|FIRST|LAST|NEXT)_TOKENS?(?:_|$)"
    r"|(?:^|_)(?:PUBLIC|PUB|CACHE|OBJECT|S3)_KEY$"
    r"|(?:^|_)(?:FORWARD|BACKWARD|FIRST|SECOND|SINGLE|MULTI|ONE|TWO|N|NUM|MAX|EVAL|WARMUP)_PASS$"
)
_NOT_A_SECRET = (
    r"(?i:|true|false|yes|no|on|off|none|null|empty|dummy|unused|auto|enabled?|disabled?|[01~]|<.*>|\*+)"
    r"|\[[A-Za-z_/]+\]|basic|bearer|oidc|oauth2?"
    r"|(?i:(?:fill|replace|change)[_ -]?(?:me|this)(?:[_ -]in)?|your[_ -][a-z_ -]+|todo|x+)"
    r"|\$\{\w+\}|\$[A-Z_][A-Z0-9_]*"
)
_COUNT = r"[0-9.]{1,9}|[0-9.]{1,5}(?:[kKMBGT]|e[0-9]{1,2})|[0-9]{1,6}0{6,}"
_PATH = r"(?:~|\.\.?|\$HOME|\$\{HOME\}|(?:s3|gs|file):/)/\S*|(?:/[\w.@-]+){2,}/?|[\w./-]+\.(?:json|pem|key|txt|p12)"
_RELATIVE_PATH = r"[a-z_.-]+(?:/[\w.-]+)+|id_(?:rsa|ecdsa|ed25519)"
_DEFAULT_PASSWORDS = {
    *("password", "pass", "pwd", "secret", "default", "example", "user", "guest", "admin", "root", "test"),
    *("postgres", "mysql", "redis", "mlflow", "airflow", "minioadmin"),
}


def credential_names(envs: Mapping[str, str]) -> set[str]:
    """Returns the variables that are credentials, or that hold one."""
    names = {name for name, value in envs.items() if is_credential(name, value) or _contains_credential(value)}
    values = {envs[name] for name in names if _is_distinctive(envs[name])}
    return names | {name for name, value in envs.items() if any(inner in value for inner in values)}


def is_common_word(value: str) -> bool:
    """Whether the value is likely to appear in a log by chance."""
    return len(value) < 4 or (len(value) < 7 and (value.isalpha() or value.isdigit())) or value in _DEFAULT_PASSWORDS


def credential_spans(text: str) -> list[tuple[int, int]]:
    """Returns where credentials are in a script or other text, in order and without overlaps."""
    if len(text) < 8 or not any(clue in text for clue in _MARKERS):
        return []
    spans: list[tuple[int, int]] = []
    for start, end in sorted(_all_spans(text)):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def redacted(text: str, replacement: Callable[[str], str] = lambda credential: "***") -> str:
    """Replaces each credential, with stars by default."""
    pieces, done = [], 0
    for start, end in credential_spans(text):
        pieces += [text[done:start], replacement(text[start:end])]
        done = end
    return "".join([*pieces, text[done:]])


def _is_distinctive(value: str) -> bool:
    """Whether the value is too unusual to appear in another variable by chance."""
    return len(value) >= 16 or (len(value) >= 8 and not re.fullmatch(r"[A-Za-z_ -]+|[0-9]+", value))


def _contains_credential(value: str) -> bool:
    """Whether an env's value contains a credential. No shell parses it, so a password may have any character."""
    passwords = [found for found in re.findall(_ANY_URL_PASSWORD, value) if not re.fullmatch(_NOT_A_SECRET, found)]
    return any(map(_may_be_secret, passwords)) or "PRIVATE KEY-----" in value or bool(credential_spans(value))


def _all_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _KNOWN:
        yield from (found.span(1) for found in re.finditer(pattern, text) if _may_be_secret(found[1]))
    for found in re.finditer(_NAMED, text):
        name, value = found[1].strip("-= "), found[2]
        is_code = re.fullmatch(r"-.*|[a-z_]+(\.[a-z_]+)+|[A-Z_]+|[a-z_]*(token|key|secret|password)", value)
        if not is_code and _may_be_secret(value) and is_credential(name, value):
            yield found.span(2)
    for found in re.finditer(_IN_JSON, text):
        if _looks_random(found[2]) and is_credential(found[1], found[2]):
            yield found.span(2)


def _may_be_secret(value: str) -> bool:
    return len(value.strip("*")) >= 4 and value not in _DEFAULT_PASSWORDS


def is_credential(name: str, value: str) -> bool:
    """Whether the name is a credential's, and the value is not a switch, a count, a path or a placeholder."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).upper().rstrip("0123456789_")
    value = value.strip()
    if re.search(_ALWAYS, words):
        is_number = re.fullmatch(r"[0-9.]{1,9}", value)
        is_likely = not is_number or bool(re.search(rf"(?:{_PASSWORD})$", words))
    elif re.search(_AS_LAST_WORD, words):
        is_likely = not re.fullmatch(_COUNT, value)
    else:
        is_likely = bool(re.search(_IF_RANDOM, words)) and _looks_random(value)
    if not is_likely or re.search(_ABOUT_A_CREDENTIAL, words) or re.search(_ML_TERMS, words):
        return False
    if re.fullmatch(_RELATIVE_PATH, value) and not re.search(_PASSWORD, words) and not _looks_random(value):
        return False
    return not (re.fullmatch(_NOT_A_SECRET, value) or _is_path(value))


def _looks_random(value: str) -> bool:
    """Whether it has a long run of letters and digits, as a generated key has and a name has not."""
    runs = re.findall(r"[A-Za-z0-9]{16,}|\b[0-9a-f]{12,}\b", value)
    return " " not in value and any(not run.isalpha() and not run.isdigit() for run in runs)


def _is_path(value: str) -> bool:
    is_base64 = re.fullmatch(r"[A-Za-z0-9+/=]{30,}", value) and not value.islower()  # which may begin with a slash
    return bool(re.fullmatch(_PATH, value)) and not is_base64
