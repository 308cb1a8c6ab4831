"""What a look at the live world found."""

from msgspec import Struct
from msgspec.structs import replace

from muster.engine.state.fingerprints import canonical, fingerprint
from muster.engine.state.model import ClusterState, Member, member_id
from muster.schemas.diagnostics import Diagnostic
from muster.stacks.machines import Deviation

_HASHED_AS = {"file_changed": "edited", "mount_lost": "unmounted"}  # the names in saved plans' bases


class Drift(Struct, frozen=True):
    """What a plan is to repair. It is never stored, since someone may fix it before the next command."""

    deviations: tuple[Deviation, ...] = ()
    paths: dict[str, dict[str, tuple[str, ...]]] = {}  # by member id, and then by the finding's kind

    def at(self, address: str) -> list[Deviation]:
        return [deviation for deviation in self.deviations if deviation.subject == address]

    def paths_on(self, member: Member, kind: str) -> tuple[str, ...]:
        return self.paths.get(member.id, {}).get(kind, ())


class Observed(Struct, frozen=True):
    """`state` has the machines and the job as they are now. `diagnostics` say what could not be seen."""

    state: ClusterState
    tails: list[str] = []  # by rank, the ends of the job's logs, if it was seen to have ended
    diagnostics: list[Diagnostic] = []
    drift: Drift = Drift()  # only a survey fills in the rest
    findings: list[Deviation] = []  # all that differs, whether or not muster can repair it
    idle_seconds: int = 0


def basis_of(state: ClusterState, drift: Drift) -> str:
    """Hashes all that a plan depends on, other than the spec and the files."""
    if drift == Drift():
        return state.basis()
    fields = canonical(state.plan_inputs())
    if drift.deviations:  # whose words vary
        fields["deviations"] = [replace(deviation, actual="") for deviation in drift.deviations]
    for machine, stored in zip(state.machines, fields.get("machines", ()), strict=True):
        for number, host in enumerate(stored["hosts"]):
            found = drift.paths.get(member_id(machine.key, number), {})
            host.update({_HASHED_AS.get(kind, kind): paths for kind, paths in found.items()})
    return fingerprint(fields)
