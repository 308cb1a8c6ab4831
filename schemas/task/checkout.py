"""A `workdir` that is a git repository."""

import re

from muster.schemas.diagnostics import failure
from muster.schemas.document import Field
from muster.schemas.spec import Checkout
from muster.schemas.task.variables import Variables

# Neither can begin like an option, and none of git's forms that run a command, such as ext::, is among them.
_URL = r"((https?|ssh|git)://([\w.-]+@)?[\w\[]|file:///|/|([\w][\w.-]*@)?\w[\w.-]*:(?![:-]|//))[^\s\0]+"
_REF = r"[^\s\0:^~?*\[\\+-][^\s\0:^~?*\[\\]*"
_CREDENTIALS = r"(?i)https?://[^/]*@|[^/]*://[^/@]*:[^/]*@|[^/@]*:[^/@]*@|.*\?"


def read_checkout(workdir: Field, variables: Variables) -> Checkout:
    """No diagnostic repeats the URL, which may hold a token."""
    url, ref = (variables.fill_path(workdir[key].text, workdir[key]).strip() for key in ("url", "ref"))
    at = (workdir["url"] or workdir).path
    if re.match(_CREDENTIALS, url):
        fix = "Take them out, and export GIT_TOKEN or GIT_SSH_KEY_PATH before you apply."
        raise failure("Credentials in a URL", "workdir.url is shown in the plan, and kept in state.", fix, at=at)
    if not (re.fullmatch(_URL, url) or variables.awaits(url)):
        fix = "Write it like {url: https://example.com/team/repo.git, ref: main}"
        raise failure("Invalid value", "workdir.url must be a git repository's address.", fix, at=at)
    if ref and not re.fullmatch(_REF, ref):
        detail = f'"{ref}" is not a branch, a tag or a commit.'
        raise failure("Invalid value", detail, "Write it like main or v1.2", at=workdir["ref"].path)
    return Checkout(url, ref or None)
