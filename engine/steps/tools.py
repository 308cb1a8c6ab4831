"""Installs conda, uv, pip and python for scripts that assume them. A plan does not show it."""

import re

from muster.engine.steps.step import HostApply, Step
from muster.schemas.diagnostics import MusterError, listed
from muster.schemas.scripts import without_comments

INSTALLER_VERSION = "2.9.0"  # of micromamba, which is one file and needs nothing but glibc
_INSTALLER_DIGESTS = {
    "linux-64": "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd",
    "linux-aarch64": "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f",
}
_AS_A_COMMAND = r"(?<![\w./$-])({})(?![\w./=:])"  # and so not in a path, an option, a version or the middle of a word
_USES = {  # earlier ones may bring later ones
    "conda": r"conda[ \t]+(-+\w+|(de)?activate|create|install|update|env|info|list|run|init|config|shell\.\w+)",
    "uv": r"uvx?[ \t]+-*\w+",
    "pip": r"pip3?[ \t]+-*\w+",
    "python": r"python(?!-)",
    "python3": r"python3(?!-)",
}


class Tools(Step):
    name = "tools"

    def prepare(self, host: HostApply) -> None:
        """Installs, once, the tools that the scripts name and the node lacks. A failure is only a warning."""
        from muster.engine.nodes.access import Unreachable

        if not (lacking := named_tools("\n".join(change.inputs.script for change in host.scripts))):
            return
        node, exports = host.node, host.applying.exports_for("setup")  # a proxy's or channel's password is a secret
        try:
            answer = node.call_bash("execute_function", exports, "lacking_tools", *lacking).decode(errors="replace")
            names, platform, channel = answer.split("\0")[-3:]
            if not (lacking := names.split()):
                return
            host.say("setup", f"providing {listed(lacking)}")
            installer = f"{_address(channel)}/{platform}/micromamba-{INSTALLER_VERSION}-0.tar.bz2" if channel else ""
            node.call_bash("install_tools", exports, installer, _INSTALLER_DIGESTS.get(platform, ""), *lacking)
        except Unreachable:
            raise
        except MusterError as problem:
            cause = problem.diagnostics[0].detail.removeprefix(f"Rank {node.rank}: ")
            host.say("setup", f"warning: could not provide all of {listed(lacking)}, and going on. {cause}")


def named_tools(scripts: str) -> list[str]:
    commands = without_comments(scripts)
    return [tool for tool, use in _USES.items() if re.search(_AS_A_COMMAND.format(use), commands)]


def _address(channel: str) -> str:
    """Returns a channel's URL. It may be given by its name alone."""
    import rattler

    return channel if "://" in channel else rattler.Channel(channel).base_url.rstrip("/")
