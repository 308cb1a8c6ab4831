"""Stopping and starting machines. Pulumi cannot do it to a TPU, and one way for both kinds is one way to test."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from muster.schemas.spec import Power
from muster.stacks.errors import CloudError
from muster.stacks.gcp import inventory
from muster.stacks.gcp.session import Session, patiently, unless_busy

_AT_REST = ("RUNNING", "READY", "STOPPED", "TERMINATED", "SUSPENDED")


def set_power(session: Session, wanted: Mapping[str, Power]) -> None:
    """By machine id. If some find no room, the others are stopped again: part of a gang would only bill."""
    with ThreadPoolExecutor(16) as pool:
        attempts = {machine: pool.submit(_reach, session, machine, power) for machine, power in wanted.items()}
        problems = [problem for attempt in attempts.values() if (problem := attempt.exception())]
        if any(isinstance(problem, CloudError) and problem.may_work_elsewhere for problem in problems):
            started = [machine for machine in wanted if wanted[machine] == "running"]
            with contextlib.suppress(CloudError):
                list(pool.map(lambda machine: _reach(session, machine, "stopped"), started))
    if problems:
        raise problems[0]


def _reach(session: Session, machine_id: str, power: Power) -> None:
    """A machine that is on its way somewhere, or that refuses because it is busy, is waited for."""
    service = inventory.service_of(machine_id)
    for _ in patiently(machine_id):
        machine = session.find(service, machine_id)
        if machine is None or inventory.fault_of(machine):
            return  # the engine looks next, and says what it finds
        if (state := inventory.state_of(machine)) not in _AT_REST:
            continue
        if inventory.power_of(machine) == power:
            return
        verb = "stop" if power == "stopped" else "resume" if state == "SUSPENDED" else "start"
        with unless_busy():
            if service == "tpu":
                operation = session.call("POST", service, f"{machine_id}:{verb}", {})
            else:  # a machine with local SSDs, as a3 has, refuses to stop unless it is told what becomes of them
                query = {"discardLocalSsd": "true"} if verb == "stop" else {}
                operation = session.call("POST", service, f"{machine_id}/{verb}", None, **query)
            session.finish(service, operation)
