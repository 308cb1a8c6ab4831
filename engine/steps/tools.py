"""Provides the programs that a host's scripts take for granted. A plan does not show it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.engine.steps.step import Step

if TYPE_CHECKING:
    from muster.engine.steps.applying import HostApply


class Tools(Step):
    name = "tools"

    def prepare(self, host: HostApply) -> None:
        from muster.engine.nodes import tools

        scripts = "\n".join(change.inputs.script for change in host.scripts)
        tools.provide(host.node, scripts, lambda said: host.say("setup", said), host.applying.exports_for("setup"))
