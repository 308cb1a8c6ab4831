"""Plans what happens over SSH: access, readiness, files, mounts and the job."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.engine.plan.model import Change
from muster.engine.plan.scripts import ScriptPlanner, changed_paths, shown
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import HOST_SCRIPTS, ClusterState, Manifest, Member, StepInputs
from muster.engine.state.step_fingerprints import access_fingerprint, autostop_summary, container_fingerprint
from muster.schemas.diagnostics import counted, listed
from muster.schemas.spec import ClusterSpec


def checkout_fingerprint(spec: ClusterSpec) -> str:
    """A mount that goes uncovers what the repository has there."""
    return fingerprint([spec.checkout, spec.inner_mounts])


def buckets_fingerprint(spec: ClusterSpec, files: Manifest) -> str | None:
    """A copy is made again when what muster uploads to its bucket changes."""
    copied = tuple(f"{bucket.store}://{bucket.name}/" for bucket in spec.buckets if bucket.mode == "COPY")
    mounts = [replace(bucket, managed=False, persistent=True) for bucket in spec.buckets]
    return fingerprint([mounts, {path: files[path] for path in files if path.startswith(copied)}]) if mounts else None


class StepPlanner(msgspec.Struct, dict=True):
    """`members` are the hosts as they will be once the machines have changed."""

    spec: ClusterSpec
    state: ClusterState | None
    members: list[Member]
    files: Manifest
    rerun: Collection[str]

    @cached_property
    def scripts(self) -> ScriptPlanner:
        return ScriptPlanner(self.spec, self.state, self.members, self.files, self.rerun)

    def changes(self) -> list[Change]:
        found = (self._ready(), self._sync(), self._checkout(), self._mount(), *self.scripts.changes(), self._run())
        steps = [change for change in found if change]
        return [*filter(None, [self._access(others=steps)]), *steps]

    @property
    def setup_inputs(self) -> StepInputs | None:
        return None if self.spec.is_service else self.scripts.inputs(self.spec.groups[0].name, "setup")

    @property
    def service_inputs(self) -> dict[str, StepInputs]:
        steps = ((group.name, kind) for group in self.spec.groups if group.role for kind in HOST_SCRIPTS)
        return {f"{group}/{kind}": inputs for group, kind in steps if (inputs := self.scripts.inputs(group, kind))}

    @cached_property
    def run_inputs(self) -> StepInputs | None:
        spec = self.spec
        if not (run := spec.run):
            return None
        setup = fingerprint(self.setup_inputs) if self.setup_inputs else ""
        members = fingerprint([member.id for member in self.members])
        container = container_fingerprint(spec, spec.groups[0].name) or ""
        return StepInputs(run.text, spec.envs, spec.secrets, self.scripts.watched(run), setup, members, container)

    @property
    def repeats_job(self) -> bool:
        job = self.state and self.state.job
        return bool(job and job.inputs == self.run_inputs and not self.rerun)

    @property
    def resumes_job(self) -> bool:
        return bool(self.repeats_job and self.state and self.state.job and self.state.job.status == "starting")

    @property
    def rechecks_job(self) -> bool:
        """A job whose machines were found stopped may have finished first, which only their disks can tell."""
        job = self.state and self.state.job
        return bool(self.repeats_job and job and job.may_have_exited)

    def _address(self, step: str) -> str:
        return f"{self.spec.name}.{step}"

    def _manifest(self, key: str | None) -> Manifest:
        return self.state.manifests.get(key or "", {}) if self.state else {}

    def _access(self, others: list[Change]) -> Change | None:
        """Every visit renews access, so this is a change of its own only when it has something to tell."""
        wanted = access_fingerprint(self.spec, self.members)
        ranks = tuple(member.rank for member in self.members if member.host.access != wanted)
        before = self.state.spec.ssh_keys if self.state else ()
        timers = (autostop_summary(self.state.spec) if self.state else None, autostop_summary(self.spec))
        if before != self.spec.ssh_keys:
            reason = "ssh_keys changed"
        elif timers[0] != timers[1]:
            reason = "autostop changed" if timers[0] else "idle nodes power themselves off"
        elif ranks and not others:
            reason = "logins need the current envs, keys and peers"
        else:
            return None
        old, new = (
            {"ssh_keys": list(keys), **({"autostop": timer} if timer else {})}
            for keys, timer in zip((before, self.spec.ssh_keys), timers, strict=True)
        )
        return Change(self._address("access"), "access", "update", reason, old, new, ranks)

    def _ready(self) -> Change | None:
        wanted = fingerprint(self.spec.ready)
        owing = [member for member in self.members if member.host.ready != wanted]
        if not self.spec.ready or not owing:
            return None
        reason = "the checks changed" if any(member.host.ready for member in owing) else "not checked since boot"
        if self.spec.ready_from == "cloud":
            reason += "; the image needs this check, which `ready:` replaces"
        after = {"checks": msgspec.to_builtins(self.spec.ready)}
        return Change(self._address("ready"), "ready", "run", reason, None, after, tuple(m.rank for m in owing))

    def _checkout(self) -> Change | None:
        if not self.spec.checkout:
            return None
        wanted = checkout_fingerprint(self.spec)
        if not (ranks := tuple(m.rank for m in self.members if "sync" in self.rerun or m.host.checkout != wanted)):
            return None
        old = self.state.spec.checkout if self.state and any(self.members[r].host.checkout for r in ranks) else None
        before, after = (msgspec.to_builtins(side) for side in (old, self.spec.checkout))
        reason = "asked for with --rerun" if "sync" in self.rerun else "it changed" if old else "not yet on the node"
        return Change(self._address("checkout"), "checkout", "sync", reason, before, after, ranks)

    def _sync(self) -> Change | None:
        wanted, forced = self.scripts.files_fingerprint, "sync" in self.rerun
        owing = [m for m in self.members if forced or m.host.files != wanted or m.host.edited]
        if not owing or not (self.spec.mounts or any(self._manifest(member.host.files) for member in owing)):
            return None
        # New nodes get everything. The difference worth showing is that of the others.
        outdated = next((m.host.files for m in owing if m.host.files not in (None, wanted)), None)
        before = self._manifest(outdated)
        after: dict[str, Any] = {"files": len(self.files), "added": [], "changed": [], "removed": []}
        for path in changed_paths(before, self.files):
            after["added" if path not in before else "changed" if path in self.files else "removed"].append(path)
        if outdated:
            reason = ", ".join(
                f"{len(after[kind]):,} {kind}" for kind in ("added", "changed", "removed") if after[kind]
            )
        elif edited := sorted({self.scripts.short(path) for member in owing for path in member.host.edited}):
            reason = f"{listed(edited)} changed on the node"
        else:
            reason = "asked for with --rerun" if forced else f"{counted(len(self.files), 'file')} to send"
        shown_before = {"files": len(before)} if outdated else None
        return Change(self._address("sync"), "sync", "sync", reason, shown_before, after, tuple(m.rank for m in owing))

    def _mount(self) -> Change | None:
        wanted = buckets_fingerprint(self.spec, self.files)
        ranks = tuple(member.rank for member in self.members if member.host.buckets != wanted or member.host.unmounted)
        if not ranks:
            return None
        reason = (
            "the buckets changed" if any(self.members[rank].host.buckets for rank in ranks) else "not yet on the node"
        )
        if all(self.members[rank].host.buckets == wanted for rank in ranks):
            reason = "a mount was lost"
        after = {b.target: f"{b.mode} {b.store}://{b.path}" for b in self.spec.buckets}
        return Change(self._address("mount"), "mount", "mount", reason, None, after, ranks)

    def _run(self) -> Change | None:
        job, inputs, address = self.state and self.state.job, self.run_inputs, self._address("run")
        ranks = tuple(member.rank for member in self.members)
        if not inputs or not self.spec.run:
            return (
                Change(address, "run", "delete", "the spec has no run", shown(job.inputs), None, ranks) if job else None
            )
        if not job:
            reason = "it has not run yet"
        elif job.inputs != inputs:
            reason = self.scripts.why(job.inputs, inputs, self.spec.run)
        elif {"run", "setup"} & set(self.rerun):
            reason = "asked for with --rerun"
        elif job.owed:
            fate = {
                "starting": "was not seen to start",
                "failed": "failed",
                "lost": "was lost with its machine, unless it had finished",
                "stopped": "was stopped with its machines, and runs again unless it had finished",
            }
            reason = f"job {job.number} {fate.get(job.status, 'is interrupted by a change')}"
        else:
            return None
        return Change(address, "run", "run", reason, shown(job.inputs if job else None), shown(inputs), ranks)
