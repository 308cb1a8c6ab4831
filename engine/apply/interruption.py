"""What an interrupted apply leaves running, and what to do about it."""

from muster.engine.state.model import ClusterState
from muster.schemas.diagnostics import Diagnostic, counted, note


class Interrupted(KeyboardInterrupt):
    """Raised once Pulumi is dead and the locks are free."""

    def __init__(self, states: list[ClusterState]) -> None:
        super().__init__()
        self.notes = [found for found in map(_still_running, states) if found]


def _still_running(state: ClusterState) -> Diagnostic | None:
    name, cost = state.name, state.hourly_cost
    running = sum(bool(machine.id) and machine.power == "running" for machine in state.machines)
    if not (running or state.unsettled):
        return None
    facts = [f"It has {counted(running, 'machine')} running" + f", at ${cost or 0:,.2f} an hour" * bool(cost) + "."]
    if state.unsettled:
        facts = ["Its machines were being changed, so any of them may be running."]
    ways = ["Run the same command to go on."]
    if state.job and state.job.live:
        facts.append(f"Job {state.job.number} goes on.")
        ways.append(f"`muster logs {name} -f` follows the job, and `muster cancel {name}` ends it.")
    elif any(record.status == "started" for member in state.members for record in member.host.records):
        facts.append("Where setup has started, it goes on.")
        ways.append(f"`muster logs {name} --setup -f` follows it, and `muster cancel {name}` ends it.")
    return note(f"{name} is still up", " ".join(facts), " ".join([*ways, f"`muster destroy {name}` removes it all."]))
