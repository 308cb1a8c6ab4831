"""Sends the local files to the hosts."""

import weakref
from collections.abc import Iterator

from msgspec.structs import replace

from muster.engine.changes import StepChange
from muster.engine.files.file_tree import in_bucket
from muster.engine.nodes.sources import Source
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState, Member
from muster.engine.steps.planning import Planning, changed_keys, ranks_of
from muster.engine.steps.step import Applying, Finding, HostApply, HostCheck, Step
from muster.schemas.diagnostics import counted, listed

_manifests: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()
"""By fingerprint, for as long as a fleet offers them, so that each is encoded once."""


class Sync(Step):
    name = "sync"
    needs_review = False  # other commits are merged between a review and its apply

    def plan(self, planning: Planning) -> Iterator[StepChange]:
        files, wanted, forced = planning.files, planning.files_fingerprint, "sync" in planning.rerun
        manifests = planning.state.manifests if planning.state else {}
        edited = {member.id: planning.drift.paths_on(member, "file_changed") for member in planning.members}
        pending = [member for member in planning.members if forced or member.host.files != wanted or edited[member.id]]
        if not pending or not (planning.spec.mounts or any(manifests.get(m.host.files or "") for m in pending)):
            return
        # New nodes get everything. The difference worth showing is that of the others.
        outdated = next((m.host.files for m in pending if m.host.files not in (None, wanted)), None)
        old = manifests.get(outdated or "", {})
        paths: dict[str, list[str]] = {"added": [], "changed": [], "removed": []}
        for path in changed_keys(old, files):
            paths["added" if path not in old else "changed" if path in files else "removed"].append(path)
        if outdated:
            reason = ", ".join(f"{len(found):,} {kind}" for kind, found in paths.items() if found)
        elif names := sorted({planning.short(path) for found in edited.values() for path in found}):
            reason = f"{listed(names)} changed on the node"
        else:
            reason = "asked for with --rerun" if forced else f"{counted(len(files), 'file')} to send"
        before, after = {"files": len(old)} if outdated else None, {"files": len(files), **paths}
        address = planning.address(self.name)
        yield StepChange(address, self.name, "sync", reason, before, after, ranks_of(pending), forced=forced)

    def with_intent(self, state: ClusterState, applying: Applying) -> ClusterState:
        if applying.change(self.name) and (tree := applying.transfer.tree):
            key = fingerprint(tree.manifest)
            state = replace(state, files=key, manifests=state.manifests | {key: tree.manifest})
        # Until its sync has ended a host holds no known set of files, even if the local ones go back.
        pending = (member for member in state.members if self.name in applying.changes_on(member))
        return state.with_hosts({member.id: replace(member.host, files=None) for member in pending})

    def apply(self, change: StepChange, host: HostApply) -> None:
        self.prepare(host)
        host.record = replace(host.record, files=host.applying.transaction.state.files)

    def prepare(self, host: HostApply) -> None:
        """Sends the files. Without a change that is only .git, which goes along whenever a script starts."""
        self._send(host, overwrites_ssh=any(m.target == "~" or m.target.startswith("~/.ssh") for m in host.spec.mounts))

    def order(self, host: HostApply) -> tuple[()]:
        self._send(host, overwrites_ssh=False)  # the order configures its hosts later
        if self.name in host.changes:
            host.record = replace(host.record, files=host.applying.transaction.state.files)
        return ()

    def _send(self, host: HostApply, *, overwrites_ssh: bool) -> None:
        if host.applying.transfer.syncs_to(host.node):
            with host.progress(self.name) as detail:
                detail.append(counted(host.applying.transfer.send(host.node), "file") + " sent")
                if overwrites_ssh:  # where muster has lines of its own
                    host.applying.environment.configure(host.node)

    def after_hosts(self, applying: Applying) -> None:
        if applying.change(self.name):
            from muster.engine.files import snapshots

            snapshots.drop_unused(applying.transaction)

    def check(self, host: HostCheck) -> Finding | None:
        if (host.state.shares_home and host.node.rank) or not (edited := _edited(host)):
            return None
        files = listed((f"{path} {how}" for path, how in edited.items()), most=10)
        return Finding("file_changed", "the files as they were synced", files + host.on_rank, tuple(edited))

    def is_unfinished(self, state: ClusterState, member: Member) -> bool:
        return bool(state.files) and member.host.files is None


def _edited(host: HostCheck) -> dict[str, str]:
    """Returns each synced path that differs on the node, and how."""
    from muster.engine.agent import inspecting

    key = host.record.files or ""
    if not (source := _manifests.get(key)):
        manifest = host.state.manifests.get(key, {})
        if not (on_nodes := {path: file_hash for path, file_hash in manifest.items() if not in_bucket(path)}):
            return {}
        source = _manifests[key] = Source.of_value(on_nodes)
    return host.node.call(inspecting.edited, host.node.offer(source))
