"""Reads git's config files, and takes the credentials out of those and of git's other text files."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import NamedTuple

from muster.schemas.credentials import credential_spans

_SECTION = re.compile(rb'\s*\[\s*([\w.-]+)(?:\s+"(?:[^"\\]|\\.)*")?\s*\]')
_SETTING = re.compile(rb'\s*([A-Za-z][\w-]*)\s*(?:=((?:[^"\\#;]|\\.|"(?:[^"\\]|\\.)*")*))?')
# These are compiled on first use, which many plans never come to.
_USER_INFO = rb"(?i)(ssh)?://([^\s/\"']*|[^\s/:@\"']+:(?!\d+/)[^\s@\"]*)@"
_QUERY = rb"(?i)(://[^\s?]+)\?[^\s\"']*(?:token|key|sig|auth|pass|secret)[\w-]*=[^\s\"']*"

_LOGIN_SECTIONS = (b"credential", b"include", b"includeif")
_LOGIN_KEY = rb"token|secret|pass|credential|cookie|header|auth(?!or)|(api|access|private|ssl)-?key"
_LOGIN_VALUE = (
    rb"(?i)authorization:|bearer |sshpass|(token|secret|password|api[_-]?key)\w*[=:]|--(password|token) | -u \S+:"
    rb"|^[^\s/:@]+:[^\s/@]+@"
)
_NAMES_OF_REFS = (b"merge", b"fetch", b"push")  # their values may hold any word


class Line(NamedTuple):
    """A setting, or with an empty `key` the header of a section. Names are in lower case."""

    section: bytes
    key: bytes
    value: bytes
    text: bytes


def config_lines(content: bytes) -> Iterator[Line]:
    """Yields the headers and settings of a config file, without its comments."""
    section = b""
    joined = re.sub(rb"(\\\\)|\\\r?\n", rb"\1", content.removeprefix(BOM_UTF8))
    for text in joined.splitlines():
        start = 0
        if header := _SECTION.match(text):
            section, start = header[1].lower().partition(b".")[0], header.end()
            yield Line(section, b"", b"", header[0].strip())
        if section and (setting := _SETTING.match(text, start)):
            value = (setting[2] or b"").strip().replace(b'"', b"")
            yield Line(section, setting[1].lower(), value, b"\t" + setting[0].strip())


def without_credentials(content: bytes) -> bytes:
    """Returns what a node gets of a file in a git folder. One that holds no credential is returned as it is."""
    if b"\0" in content:
        return content
    if _is_config_with_a_login(content):
        content = b"".join(line.text + b"\n" for line in config_lines(content) if not _is_login(line))
    return _with_plain_urls(content)


def without_local_paths(content: bytes, *, is_moved: bool) -> bytes:
    """Drops the settings that would send git on a node to look for its work tree elsewhere."""

    def is_local(line: Line) -> bool:
        if line.section == b"extensions":
            return is_moved and line.key == b"relativeworktrees"  # for which an older git refuses the repository
        if line.section != b"core":
            return False
        if is_moved:
            return line.key in (b"worktree", b"bare")
        return line.key == b"worktree" and line.value.startswith(b"/")

    return b"".join(line.text + b"\n" for line in config_lines(content) if not is_local(line))


def _is_config_with_a_login(content: bytes) -> bool:
    """Whether this is a config with a credential. It goes by content: an included file may have any name."""
    first = re.search(rb"^[ \t]*[^\s#;].*", content.removeprefix(BOM_UTF8), re.MULTILINE)
    if not (first and _SECTION.match(first[0])):
        return False
    uncommented = re.sub(rb"[#;]+", b"\n", content)  # an old token is often only commented out
    return any(map(_is_login, (*config_lines(content), *config_lines(uncommented))))


def _is_login(line: Line) -> bool:
    if line.section in _LOGIN_SECTIONS or re.search(_LOGIN_KEY, line.key):
        return True
    if not line.value or (line.key in _NAMES_OF_REFS and line.section in (b"remote", b"branch")):
        return False
    value = _with_plain_urls(line.value)
    return bool(re.search(_LOGIN_VALUE, value) or credential_spans(value.decode(errors="replace")))


def _with_plain_urls(text: bytes) -> bytes:
    return re.sub(_QUERY, rb"\1", re.sub(_USER_INFO, _without_password, text)) if b"://" in text else text


def _without_password(url: re.Match[bytes]) -> bytes:
    """Drops a URL's password. Except over SSH the user name goes too, since it may itself be the token."""
    return url[1] + b"://" + url[2].partition(b":")[0] + b"@" if url[1] else b"://"
