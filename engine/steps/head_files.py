"""Copies the files that a service's head has made to the hosts that are about to join it. A plan does not show it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.engine.steps.step import Step

if TYPE_CHECKING:
    from muster.engine.steps.applying import HostApply


class HeadFiles(Step):
    name = "head_files"

    def prepare(self, host: HostApply) -> None:
        from muster.engine.nodes import head_files

        applying = host.applying
        if not (host.spec.head_files and host.node.rank and host.scripts):
            return
        with applying.lock:  # the head has finished before any other host begins
            if not applying.head_archive:
                archive = applying.scratch() / "head.tar"
                head_files.pack(applying.fleet.nodes[0], host.spec.head_files, archive)
                applying.head_archive = archive
        head_files.unpack(host.node, applying.head_archive)
