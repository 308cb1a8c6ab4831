"""Recognises a credential file by its name, or by its content where the name leaves doubt."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from muster.schemas.credentials import credential_spans

# Every name that the patterns below match holds one of these, in lower case. Looking for them is much faster.
_FRAGMENTS = (
    *("env", "cred", "secret", "token", "key", "auth", "pass", "account", "kube", "id_", "gitconfig", "jwt", "kaggle"),
    *("netrc", "pypirc", "npmrc", "yarnrc", "condarc", "rclone", "boto", "s3cfg", "dockercfg", "sa.json", "gcp.json"),
    *(".pem", ".p12", ".pfx", ".ppk", ".jks", "local", "vars"),
)
_GOOGLE_KEY = re.compile(r"-[0-9a-f]{12}\.json")  # as the console names a service account's
# These are compiled on first use, which many plans never come to.
_WRITTEN_BY_CI = (
    r"gha-creds-.*\.json|gha-kubeconfig-.*|git-credentials-.*\.config|\.ci_job_jwt_file|\.gcp_temp_cred\.json"
)
_SETTINGS = r"(\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|sh|properties))?"
_CERTAIN = (
    r"\.env([._-].*)?|.*\.env|\.envrc|\.flaskenv|[._]netrc|\.pypirc|\.pgpass|\.boto|\.s3cfg|\.dockercfg|\.htpasswd"
    r"|id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]+)?|.*\.(p12|pfx|ppk|jks|keystore|key|kubeconfig)|kaggle\.json|rclone\.conf"
    rf"|(.*[._-])?(credentials?|creds|secrets?|passwords?|kubeconfig|(api|access|private)[_-]?keys?){_SETTINGS}"
    r"|(client_secret|service[_-]?account|(credentials|secrets)\.).*\.(json|ya?ml|toml)"
    r"|(.*[._-])?(token|key)|((hf|gh|github|wandb|api|auth|access)[_-])?(token|key)\.txt|(token|auth)\.json"
)
_DOUBTFUL = (
    r".*(cred|secret|token|key|auth|passw|account|gitconfig|kube|local|vars).*|.*\.pem|\.(npm|yarn|conda)rc(\.yml)?"
    r"|(.*-[0-9a-f]{12}|(.*[_-])?(sa|gcp))\.json|\.?env\..+"
)
_SAMPLE = r".*[._-](example|sample|template|dist|pub)(\.\w+)?"
_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh", "gcloud", ".secure_files"}
_FOLDERS |= {"secrets", ".secrets", "credentials", ".credentials", "creds"}
_CODE = (".py", ".pyc", ".js", ".ts", ".go", ".md", ".gitignore", ".skyignore", ".gitkeep", "known_hosts")
_CONTENT = (
    r'PRIVATE KEY( BLOCK)?-----|"type":\s*"(service_account|authorized_user|external_account)"'
    r"|(?i:authorization:|_auth(token)?=|(passw(or)?d|secret|(api|access|private)[_-]?key|(access|refresh|auth|hf|api)"
    r"[_-]?token)[\"']?[ \t]*[:=][ \t]*([\"'][^\s\"']{6,}[\"']|[\w/+=-]{16,}\s))"
)
_MAX_BYTES = 64 << 10  # a larger file is something else, such as a model's vocabulary
_MAX_DOUBTFUL = 100  # in one folder; more such names are a data set, which is not read


def is_written_by_ci(name: str) -> bool:
    return bool(re.fullmatch(_WRITTEN_BY_CI, name))


def is_credential_name(name: str) -> bool:
    return bool(re.fullmatch(_CERTAIN, name.lower())) and not re.fullmatch(_SAMPLE, name.lower())


def is_credential_folder(name: str) -> bool:
    return name.lower() in _FOLDERS


def suspect_names(names: Collection[str]) -> set[str]:
    """Returns the names that a credential file might have. One look at all of them rules most folders out."""
    joined = "/".join(names).lower()
    found = {name for fragment in _FRAGMENTS if fragment in joined for name in names if fragment in name.lower()}
    if _GOOGLE_KEY.search(joined):
        found.update(filter(_GOOGLE_KEY.search, names))
    return found


def credentials_among(folder: Path, names: Collection[str], *, in_credential_folder: bool) -> set[str]:
    """Returns those of a folder's files that are credentials."""
    if in_credential_folder:
        certain = {name for name in names if not (re.fullmatch(_SAMPLE, name) or name.endswith(_CODE))}
    else:
        certain = set(filter(is_credential_name, names))
    doubtful = [name for name in names if name not in certain and re.fullmatch(_DOUBTFUL, name.lower())]
    found = {name for name in certain if _is_small(folder / name)}
    if len(doubtful) <= _MAX_DOUBTFUL:
        found.update(name for name in doubtful if _holds_a_credential(folder / name))
    return found


def _is_small(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return file.stat().st_size <= _MAX_BYTES
    return False


def _holds_a_credential(file: Path) -> bool:
    with contextlib.suppress(OSError):
        text = file.read_text("utf-8", errors="replace") if _is_small(file) else ""
        return bool(re.search(_CONTENT, text) or credential_spans(text))
    return False
