"""Installs conda, uv, pip and python for scripts that assume them."""

import re
from collections.abc import Callable

from muster.engine.nodes.node import Node, Unreachable
from muster.schemas.diagnostics import MusterError, listed
from muster.schemas.scripts import without_comments

INSTALLER_VERSION = "2.9.0"  # of micromamba, which is one file and needs nothing but glibc
_INSTALLER_DIGESTS = {
    "linux-64": "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd",
    "linux-aarch64": "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f",
}
# As a command, and so not in a path, an option, a version or the middle of a word. Earlier ones may bring later ones.
_USES = {
    tool: re.compile(rf"(?<![\w./$-])({use})(?![\w./=:])")
    for tool, use in {
        "conda": r"conda[ \t]+(-+\w+|(de)?activate|create|install|update|env|info|list|run|init|config|shell\.\w+)",
        "uv": r"uvx?[ \t]+-*\w+",
        "pip": r"pip3?[ \t]+-*\w+",
        "python": r"python(?!-)",
        "python3": r"python3(?!-)",
    }.items()
}


def named_tools(scripts: str) -> list[str]:
    commands = without_comments(scripts)
    return [tool for tool, use in _USES.items() if use.search(commands)]


def _address(channel: str) -> str:
    """Returns a channel's URL. It may be given by its name alone."""
    import rattler

    return channel if "://" in channel else rattler.Channel(channel).base_url.rstrip("/")


def provide(node: Node, scripts: str, say: Callable[[str], None], environment: str = "") -> None:
    """Installs, once, the tools that the scripts name and the node lacks. A failure is only a warning.

    `environment` exports the secrets, since a proxy or a channel with a password is one.
    """
    if not (lacking := named_tools(scripts)):
        return
    try:
        answer = node.call("execute_function", environment, "lacking_tools", *lacking).decode(errors="replace")
        names, platform, channel = answer.split("\0")[-3:]
        if not (lacking := names.split()):
            return
        say(f"providing {listed(lacking)}")
        installer = f"{_address(channel)}/{platform}/micromamba-{INSTALLER_VERSION}-0.tar.bz2" if channel else ""
        node.call("install_tools", environment, installer, _INSTALLER_DIGESTS.get(platform, ""), *lacking)
    except Unreachable:
        raise
    except MusterError as problem:
        cause = problem.diagnostics[0].detail.removeprefix(f"Rank {node.rank}: ")
        say(f"warning: could not provide all of {listed(lacking)}, and going on. {cause}")
