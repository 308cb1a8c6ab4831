"""A cluster's jobs in Slurm: finding, submitting and cancelling them, and telling what ended one."""

import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from muster.schemas.diagnostics import error
from muster.stacks import retry
from muster.stacks.errors import CloudError
from muster.stacks.machines import Endpoint, LiveMachine
from muster.stacks.slurm.shell import Shell, script

_ENDED = re.compile(r"BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|REVOKED|TIMEOUT")
_QUIET_LOOKS = 5
_STUCK_AFTER = 300  # seconds; a node that hangs keeps its job completing until an administrator steps in
_CANCELLED = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+))?")
_CAUSES = {
    "TIMEOUT": "It met its time limit.",
    "TIME LIMIT": "It met its time limit.",
    "PREEMPTED": "It was preempted.",
    "PREEMPTION": "It was preempted.",
    "JOB REQUEUE": "It was preempted.",
    "NODE_FAIL": "A node failed.",
    "NODE FAILURE": "A node failed.",
    "OUT_OF_MEMORY": "It ran out of memory.",
    "DEADLINE": "It could not have ended by its deadline.",
}


@dataclass
class Job:
    id: str
    key: str
    state: str
    start: int | None  # expected, while it is pending
    end: int | None
    reason: str
    marks: set[str] = field(default_factory=set)
    hosts: list[tuple[str, int]] = field(default_factory=list)
    host_key: str | None = None

    @property
    def has_ended(self) -> bool:
        return bool(_ENDED.fullmatch(self.state))

    @property
    def is_live(self) -> bool:
        """Whether it can still take work. One that is neither live nor ended is saving, or being cleaned up after."""
        return not (self.has_ended or self.state == "COMPLETING" or self.marks)

    def as_machine(self, user: str, estimate: int | None) -> LiveMachine:
        if self.state != "RUNNING" or not self.hosts:
            reason = self._why_pending(estimate)
            return LiveMachine(self.key, self.id, "running", (), pending=reason, host_key=self.host_key)
        endpoints = tuple(Endpoint(user, address, port, address) for address, port in self.hosts)
        return LiveMachine(self.key, self.id, "running", endpoints, host_key=self.host_key, expires_at=self.end)

    def _why_pending(self, estimate: int | None) -> str:
        if self.state != "PENDING":
            return f"Slurm job {self.id} is {'starting' if self.state == 'RUNNING' else self.state.lower()}"
        said = f"Slurm job {self.id} waits ({'not yet scheduled' if self.reason == 'None' else self.reason})"
        if (start := self.start or estimate) and start > time.time():
            said += time.strftime(", and is expected to start by %Y-%m-%d %H:%M UTC", time.gmtime(start + 59))
        return said


class Ending(NamedTuple):
    why: str
    was_cancelled: bool = False  # by a person
    has_halted: bool = False  # by its own timer


class Allocations:
    """Those of one lineage. Each has a folder in the cluster's home, named by its machine's key."""

    def __init__(self, shell: Shell, name: str, lineage: str, home: str) -> None:
        self._shell, self._name, self._lineage, self._home = shell, name, lineage, home

    def folder(self, key: str) -> str:
        return f"{self._home}/.muster/slurm/{key}"

    def jobs(self) -> list[Job]:
        """Lists all that Slurm still knows. Raises if it cannot be asked, since that is no sign that any has gone."""
        found: dict[str, Job] = {}
        for line in self._shell.call("list_jobs", self._home, self._lineage).require("Cannot list Slurm's jobs"):
            kind, job_id, rest = line.split(" ", 2)
            if kind == "job":
                key, state, start, end, reason = rest.split(" ", 4)
                found[job_id] = Job(job_id, key, state, _moment(start), _moment(end), reason)
            elif kind == "mark":
                found[job_id].marks.add(rest)
            elif kind == "host":
                address, port = rest.split()
                found[job_id].hosts.append((address, int(port)))
            else:
                found[job_id].host_key = " ".join(rest.split()[:2])
        return list(found.values())

    def submit(self, key: str, options: Sequence[str], save_seconds: int) -> str:
        """Returns the new job's id. It takes the place of any that an earlier try may have left."""
        self.cancel([job.id for job in self.jobs() if job.key == key])
        scripts, name = (script("batch.sh"), script("host.sh")), f"--job-name={self._name}:{key}:{self._lineage}"
        answer = self._shell.call("submit", self._home, key, *scripts, str(save_seconds), *options, name)
        if not (job_id := "".join(answer.require("Slurm refused the request"))):
            raise CloudError("transient", error("sbatch named no job", answer.noise, "Run the command again."))
        return job_id

    def cancel(self, ids: Collection[str]) -> None:
        """Ends those of these jobs that are the cluster's, and waits. One that is saving is left to finish."""
        if not ids:
            return
        if live := [job.id for job in self.jobs() if job.id in ids and (job.is_live or job.state == "PENDING")]:
            answer = self._shell.call("scancel", *live)
            if answer.code and any(job.id in live and job.is_live for job in self.jobs()):
                answer.require("Cannot cancel the allocation")
        self.await_end(ids)

    def revoke_others(self, kept: Collection[str]) -> None:
        """Ends every job but those whose id or key is kept, even one that sbatch has yet to hand in."""
        self._shell.call("revoke", self._home, *kept).require("Cannot write in the cluster's home")
        self.cancel([job.id for job in self.jobs() if job.id not in kept and not job.has_ended])

    def await_end(self, ids: Collection[str] = (), on_wait: Callable[[str], object] = str) -> None:
        """Waits for these jobs, and for those that are ending, so that no two allocations write in the home at once."""
        for turn, waited in enumerate(retry.poll(retry.exponential(0.1, 5))):
            left = [job for job in self.jobs() if not job.has_ended and (job.id in ids or not job.is_live)]
            is_stuck = waited > _STUCK_AFTER
            if is_stuck and (running := [job.id for job in left if job.is_live or "halted" in job.marks]):
                self._shell.call("scancel", *running).require("Cannot cancel the allocation")
            if not left or (is_stuck and all(job.state == "COMPLETING" for job in left)):
                return
            if turn == _QUIET_LOOKS:
                on_wait(f"waiting for Slurm job {left[0].id}, which is still saving or being cleaned up")

    def ending(self, job_id: str, key: str) -> Ending:
        """Says what ended a job. Slurm soon forgets one, and then only its output tells."""
        found = next((job for job in self.jobs() if job.id == job_id), None)
        if found and found.is_live:
            return Ending("")
        state = found.state if found else None
        lines = self._shell.call("describe_end", self.folder(key)).lines
        said, job = _CANCELLED.search("\n".join(lines)), f"Its allocation was Slurm job {job_id}."
        own = [line.removeprefix("muster: ") for line in lines if line.startswith("muster: ")]
        if "mark expired" in lines:
            return Ending(f"{job} {_CAUSES['TIMEOUT']}")
        if "mark preempted" in lines:
            return Ending(f"{job} {_CAUSES['PREEMPTED']}")
        if "mark halted" in lines:
            return Ending(f"{job} {own[-1] if own else 'It ended with its work.'}", has_halted=not own)
        if cause := _CAUSES.get((said[1] or "").strip() if said else "") or _CAUSES.get(state or ""):
            return Ending(f"{job} {cause}")
        if own:
            return Ending(f"{job} {own[0]} See {self.folder(key)}/output.")
        if state == "CANCELLED" or (state in (None, "COMPLETING", "RUNNING") and (said or "mark output" not in lines)):
            return Ending(f"{job} Someone cancelled it.", was_cancelled=True)
        return Ending(f"{job} Slurm has it as {state or 'forgotten'}. See {self.folder(key)}/output.")


def _moment(text: str) -> int | None:
    return int(text) if text.isdigit() else None
