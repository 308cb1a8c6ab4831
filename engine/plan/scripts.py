"""Plans the scripts that each host runs by itself, and the container that they run in."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

from msgspec import Struct

from muster.engine.plan.model import Action, Change, Risk
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import HOST_SCRIPTS, ClusterState, Host, HostScript, Manifest, Member, StepInputs
from muster.engine.state.step_fingerprints import container_fingerprint, container_targets
from muster.schemas.diagnostics import listed
from muster.schemas.patterns import Patterns
from muster.schemas.spec import ClusterSpec, Script

NOT_MADE = "not made"  # a host's container, from the first try to make one until that succeeds
_RERUN_BY = {"initialize": set(), "setup": {"setup"}, "start": {"setup", "run"}}


def changed_paths(before: Manifest, after: Manifest) -> list[str]:
    changed = [path for path, signature in after.items() if before.get(path) != signature]
    return sorted([*changed, *before.keys() - after.keys()])


def has_had_container(host: Host) -> bool:
    return host.container not in (None, NOT_MADE)


def script_of(spec: ClusterSpec, group: str, kind: HostScript) -> Script | None:
    role = spec.group(group).role
    script: Script | None = getattr(role, kind) if role else spec.setup if kind == "setup" else None
    return script


def shown(inputs: StepInputs | None) -> dict[str, Any] | None:
    return {"script": inputs.script, "envs": inputs.envs, "secrets": list(inputs.secrets)} if inputs else None


class ScriptPlanner(Struct, dict=True):
    """`members` are the hosts as they will be once the machines have changed."""

    spec: ClusterSpec
    state: ClusterState | None
    members: list[Member]
    files: Manifest
    rerun: Collection[str]
    _inputs: dict[tuple[str, HostScript], StepInputs | None] = {}
    _watched: dict[object, str] = {}

    def inputs(self, group: str, kind: HostScript) -> StepInputs | None:
        if (group, kind) not in self._inputs:
            self._inputs[group, kind] = self._work_out(group, kind)
        return self._inputs[group, kind]

    def _work_out(self, group: str, kind: HostScript) -> StepInputs | None:
        spec, head = self.spec, self.members[0]
        if not (script := script_of(spec, group, kind)):
            return None
        if kind == "initialize":
            return StepInputs(script.text, spec.envs, spec.secrets, items=script.items)
        earlier = self.inputs(group, "initialize") if kind == "setup" else self.inputs(group, "setup")
        role, envs, led_by = spec.group(group).role, spec.envs, ""
        if kind == "start" and role:
            envs = role.variables | envs
            led_by = "" if group == head.machine.group else fingerprint([head.id, spec.head_files])
        rest = (fingerprint(earlier) if earlier else "", led_by, container_fingerprint(spec, group) or "")
        return StepInputs(script.text, envs, spec.secrets, self.watched(script), *rest, script.items)

    @cached_property
    def files_fingerprint(self) -> str:
        return fingerprint(self.files)

    def watched(self, script: Script) -> str:
        if script.watch is None and not self.spec.checkout:
            return self.files_fingerprint
        if script.watch not in self._watched:
            files = {path: self.files[path] for path in self._matching(script, self.files)}
            self._watched[script.watch] = fingerprint([files, self.spec.checkout] if self.spec.checkout else files)
        return self._watched[script.watch]

    def watches_nothing(self, script: Script) -> bool:
        return bool(script.watch) and not self.spec.checkout and not self._matching(script, self.files)

    def short(self, path: str) -> str:
        return path.removeprefix(self.spec.script_folder + "/")

    def _matching(self, script: Script, paths: Iterable[str]) -> list[str]:
        if script.watch is None:
            return list(paths)
        patterns = Patterns(line[1:] if line.startswith("./") else line for line in script.watch)
        return [path for path in paths if patterns.cover(self.short(path))]

    def changes(self) -> Iterator[Change]:
        initialize, setup, start = (list(self._script_changes(kind)) for kind in HOST_SCRIPTS)
        yield from (*initialize, *self._containers(), *setup, *start)

    def _by_role(self, step: str) -> dict[str, list[Member]]:
        found, roles = defaultdict(list), {g.name: f"[{g.role.name}]" for g in self.spec.groups if g.role}
        for member in self.members:
            found[f"{self.spec.name}.{step}{roles.get(member.machine.group, '')}"].append(member)
        return found

    def _containers(self) -> Iterator[Change]:
        for address, members in self._by_role("container").items():
            group = members[0].machine.group
            wanted = container_fingerprint(self.spec, group)
            if owing := [member for member in members if member.host.container != wanted]:
                was_there = self.state and any(member.host.container for member in owing)
                before = _container_fields(self.state.spec, group) if self.state and was_there else None
                after = _container_fields(self.spec, group)
                action: Action = "delete" if not after else "replace" if was_there else "create"
                reason = "scripts run inside it"
                risks: tuple[Risk, ...] = ()
                if any(has_had_container(member.host) for member in owing):
                    reason, risks = "the machine stays; what was written outside the mounts is lost", ("loses_disk",)
                elif not after:
                    reason = "the spec has none"
                ranks = tuple(member.rank for member in owing)
                yield Change(address, "container", action, reason, before, after, ranks, risks=risks)

    def _script_changes(self, kind: HostScript) -> Iterator[Change]:
        stored = self.state.setups if self.state else {}
        head_starts = False
        for address, members in self._by_role(kind).items():
            group = members[0].machine.group
            inputs, script = self.inputs(group, kind), script_of(self.spec, group, kind)
            if not (inputs and script):
                continue
            wanted, before = fingerprint(inputs), None
            reasons: dict[int, str] = {}
            explained: dict[str, str] = {}
            for member in members:
                record = getattr(member.host, kind)
                if record is None:
                    reasons[member.rank] = "it has not run there" + " since boot" * (kind == "start")
                elif record.inputs != wanted and record.inputs not in stored:
                    reasons[member.rank] = "what ran there is not on record"
                elif record.inputs != wanted:
                    before = stored[record.inputs]
                    if record.inputs not in explained:
                        explained[record.inputs] = self.why(before, inputs, script)
                    reasons[member.rank] = explained[record.inputs]
                elif record.status != "succeeded":
                    fate = "failed" if record.status == "failed" else "was not seen to end"
                    reasons[member.rank] = f"its last try {fate}"
                elif _RERUN_BY[kind] & set(self.rerun):
                    reasons[member.rank] = "asked for with --rerun"
                elif head_starts:
                    reasons[member.rank] = "the head starts again"
            head_starts |= kind == "start" and 0 in reasons
            if reasons:
                reason, action = "; ".join(dict.fromkeys(reasons.values())), "run" if kind == "start" else "setup"
                yield Change(address, kind, action, reason, shown(before), shown(inputs), tuple(reasons))  # type: ignore[arg-type]

    def why(self, before: StepInputs, after: StepInputs, script: Script) -> str:
        causes = ["the script"] if (before.script, before.items) != (after.script, after.items) else []
        if envs := changed_paths(before.envs, after.envs):
            causes.append(f"envs ({listed(envs)})")
        if before.secrets != after.secrets:
            causes.append("the secrets' names")
        if before.files != after.files:
            applied = self.state.manifests.get(self.state.files or "", {}) if self.state else {}
            paths = self._matching(script, changed_paths(applied, self.files))
            causes.append(listed(map(self.short, paths), most=3) or "the watched files")
        causes += ["the container"] if before.container != after.container else []
        causes += ["setup"] if before.setup != after.setup else []
        causes += ["the head" if self.spec.is_service else "the set of nodes"] * (before.members != after.members)
        return f"{', '.join(causes)} changed"


def _container_fields(spec: ClusterSpec, group: str) -> dict[str, Any] | None:
    container = next((each.container for each in spec.groups if each.name == group), None)
    if not container:
        return None
    return {"image": container.image, "run_options": list(container.run_options), "mounts": container_targets(spec)}
