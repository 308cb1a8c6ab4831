"""Tells a credential file by its name, and by its content where the name leaves doubt."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

# Every name that the patterns below match holds one of these, in lower case. Looking for them is much faster.
_CLUES = (
    *("env", "cred", "secret", "token", "key", "auth", "pass", "account", "kube", "id_", "gitconfig", "jwt", "kaggle"),
    *("netrc", "pypirc", "npmrc", "yarnrc", "condarc", "rclone", "boto", "s3cfg", "dockercfg", "sa.json", "gcp.json"),
    *(".pem", ".p12", ".pfx", ".ppk", ".jks", ".tfvars"),
)
_GOOGLE_KEY = re.compile(r"-[0-9a-f]{12}\.json")  # as the console names a service account's
_WRITTEN_BY_CI = re.compile(
    r"gha-creds-.*\.json|gha-kubeconfig-.*|git-credentials-.*\.config|\.ci_job_jwt_file|\.gcp_temp_cred\.json"
)
_SETTINGS = r"(\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|sh|properties))?"
_CERTAIN = re.compile(
    r"\.env([._-].*)?|.*\.env|\.envrc|\.flaskenv|[._]netrc|\.pypirc|\.pgpass|\.boto|\.s3cfg|\.dockercfg|\.htpasswd"
    r"|id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]+)?|.*\.(p12|pfx|ppk|jks|keystore|key|kubeconfig)|kaggle\.json|rclone\.conf"
    rf"|(.*[._-])?(credentials?|creds|secrets?|passwords?|kubeconfig|(api|access|private)[_-]?keys?){_SETTINGS}"
    r"|(client_secret|service[_-]?account|(credentials|secrets)\.).*\.(json|ya?ml|toml)"
    r"|(.*[._-])?(token|key)|((hf|gh|github|wandb|api|auth|access)[_-])?(token|key)\.txt|(token|auth)\.json"
)
_DOUBTFUL = re.compile(
    r".*(cred|secret|token|key|auth|passw|account|gitconfig|kube).*|.*\.(pem|tfvars)|\.(npm|yarn|conda)rc(\.yml)?"
    r"|(.*-[0-9a-f]{12}|(.*[_-])?(sa|gcp))\.json|\.?env\.\w+"
)
_SAMPLE = re.compile(r".*[._-](example|sample|template|dist|pub)(\.\w+)?")
_FOLDERS = {".aws", ".azure", ".docker", ".gnupg", ".kube", ".ssh", "gcloud", ".secure_files"}
_FOLDERS |= {"secrets", ".secrets", "credentials", ".credentials", "creds"}
_CODE = (".py", ".pyc", ".js", ".ts", ".go", ".md", ".gitignore", ".skyignore", ".gitkeep", "known_hosts")
_CONTENT = re.compile(
    rb"PRIVATE KEY( BLOCK)?-----|\b(gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]{20}"
    rb"|\bhf_[A-Za-z0-9]{20}|\bAKIA[0-9A-Z]{16}"
    rb"|://[^\s/:@]+:[^\s/@]+@|\"type\":\s*\"(service_account|authorized_user|external_account)\""
    rb"|(?i:authorization:|_auth(token)?=|(passw(or)?d|secret|(api|access|private)[_-]?key|(access|refresh|auth|hf|api)"
    rb"[_-]?token)[\"']?[ \t]*[:=][ \t]*([\"'][^\s\"']{6,}[\"']|[\w/+=-]{16,}\s))"
)
_MOST_BYTES = 64 << 10
_MOST_GOOGLE_KEYS = 20  # in one folder; more such names are a data set


def is_written_by_ci(name: str) -> bool:
    return bool(_WRITTEN_BY_CI.fullmatch(name))


def is_credential_name(name: str) -> bool:
    return bool(_CERTAIN.fullmatch(name.lower())) and not _SAMPLE.fullmatch(name.lower())


def is_credential_folder(name: str) -> bool:
    return name.lower() in _FOLDERS


def suspects_among(names: Collection[str]) -> set[str]:
    """Returns the names that a credential file might have. One look at all of them rules most folders out."""
    joined = "/".join(names).lower()
    clues = [clue for clue in _CLUES if clue in joined] + _GOOGLE_KEY.findall(joined)[:_MOST_GOOGLE_KEYS]
    clued = {name for clue in clues for name in names if clue in name.lower()}
    return {name for name in clued if any(p.fullmatch(name.lower()) for p in (_WRITTEN_BY_CI, _CERTAIN, _DOUBTFUL))}


def is_credential(file: Path, *, in_credential_folder: bool) -> bool:
    """Decides on a file that is a suspect, or that is in a credential folder."""
    name = file.name.lower()
    with contextlib.suppress(OSError):
        if file.stat().st_size > _MOST_BYTES:  # such as a model's vocabulary, or slides
            return False
        if is_credential_name(name) or (in_credential_folder and not (_SAMPLE.fullmatch(name) or name.endswith(_CODE))):
            return True
        return bool(_CONTENT.search(file.read_bytes()))
    return False
