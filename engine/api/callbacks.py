"""How a command that plans and applies talks to its caller."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from muster.engine.api.reports import PlanReport, StatusReport
from muster.engine.events import Report
from muster.schemas.diagnostics import MusterError


def ignore(*values: object) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Callbacks:
    """With none of them, a command shows nothing and acts as with `-y`."""

    on_plan: Callable[[PlanReport], None] = ignore
    approve: Callable[[PlanReport], bool] | None = None  # a yes is also consent to the plan's risks
    approve_overwrite: Callable[[MusterError], bool] | None = None  # asked when files have changed on the nodes
    on_event: Report = ignore
    on_applied: Callable[[PlanReport, StatusReport], None] = ignore  # an error in it still ends with the bills
    on_destroyed: Callable[[str], None] = ignore  # for each cluster that `purge` could destroy after all
    progress_view: Callable[[int], AbstractContextManager[Report]] | None = None  # takes the number of clusters

    def events(self, clusters: int) -> AbstractContextManager[Report]:
        """Opens what receives one apply's events. It is closed before the next question is asked."""
        return self.progress_view(clusters) if self.progress_view else nullcontext(self.on_event)


SILENT = Callbacks()
