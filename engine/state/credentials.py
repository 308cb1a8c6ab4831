"""Migrates documents of older releases, which stored credentials among the envs, in scripts and in settings."""

from collections.abc import Iterable

from msgspec.structs import replace

from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.machine_settings import with_settings_hidden
from muster.engine.state.model import FORMAT_VERSION, HOST_SCRIPTS, ClusterState, Host, Machine, StepInputs, members_of
from muster.engine.state.step_fingerprints import access_fingerprint, container_fingerprint
from muster.schemas.credentials import is_common_word
from muster.schemas.inferred_secrets import split_envs, without_credentials
from muster.schemas.placeholders import with_placeholders
from muster.schemas.spec import ClusterSpec


class Migration:
    """Takes the credentials out of a spec and its steps, and renames each fingerprint that they were part of.

    What was done with the old spec then counts as done with the new one, so nothing runs again.
    """

    def __init__(self, spec: ClusterSpec, machines: tuple[Machine, ...], steps: Iterable[StepInputs]) -> None:
        self.spec, self.values = without_credentials(spec)
        self._steps = {fingerprint(inputs): inputs for inputs in steps}
        self._renamed: dict[str | None, str | None] = {}
        if self.values:
            members = list(members_of(machines))
            self._renamed[access_fingerprint(spec, members)] = access_fingerprint(self.spec, members)
            self._renamed[fingerprint(spec.ready)] = fingerprint(self.spec.ready)
            for group in spec.groups:
                self._renamed[container_fingerprint(spec, group.name)] = container_fingerprint(self.spec, group.name)

    def inputs(self, old: StepInputs) -> StepInputs:
        found: dict[str, str] = {}
        envs, secrets = split_envs(old.envs, old.secrets, found)
        script, *items = (with_placeholders(text, found) for text in (old.script, *old.items))
        self.values = found | self.values
        earlier, container = self.step_key(old.setup), self._renamed.get(old.container) or old.container
        clean = replace(old, script=script, items=tuple(items), envs=envs, secrets=secrets)
        return replace(clean, setup=earlier, container=container)

    def step_key(self, key: str) -> str:
        if key in self._steps and key not in self._renamed:
            self._renamed[key] = fingerprint(self.inputs(self._steps[key]))
        return self._renamed.get(key) or key

    def knows_step(self, key: str) -> bool:
        return key in self._steps

    def machines(self, machines: tuple[Machine, ...]) -> tuple[Machine, ...]:
        return tuple(replace(machine, hosts=tuple(map(self._host, machine.hosts))) for machine in machines)

    def _host(self, host: Host) -> Host:
        changes: dict[str, object] = {}
        for field in ("access", "ready", "container"):
            changes[field] = self._renamed.get(getattr(host, field), getattr(host, field))
        for kind in HOST_SCRIPTS:
            if record := getattr(host, kind):
                changes[kind] = replace(record, inputs=self.step_key(record.inputs))
        return replace(host, **changes)


def migrate_state(state: ClusterState) -> tuple[ClusterState, dict[str, str]]:
    """Returns the state in today's format and without credentials, and the values that it held."""
    state = replace(state, format_version=FORMAT_VERSION)
    hidden, in_settings = with_settings_hidden(state)
    migration = Migration(hidden.spec, hidden.machines, state.setups.values())
    setups = {migration.step_key(key): migration.inputs(inputs) for key, inputs in state.setups.items()}
    job = state.job and replace(state.job, inputs=migration.inputs(state.job.inputs))
    if not (migration.values or in_settings):
        return state, {}
    machines = migration.machines(hidden.machines)
    clean = replace(hidden, spec=migration.spec, setups=setups, job=job, machines=machines, former_basis={})
    return replace(clean, former_basis={clean.basis(): state.basis()}), migration.values | in_settings


def masked_tails(tails: list[str], values: Iterable[str]) -> list[str]:
    """Masks the values in the stored ends of logs."""
    for secret in sorted((value for value in values if not is_common_word(value)), key=len, reverse=True):
        tails = [tail.replace(secret, "***") for tail in tails]
    return tails
