"""Waiting for a job that is a server to answer its probe."""

import contextlib
import json
import threading
import time
from collections.abc import Mapping
from string import Template

from muster.engine.events import Output, Progress, Report
from muster.engine.nodes import node_scripts, readiness
from muster.engine.nodes.fleet import Fleet
from muster.engine.state.model import Job
from muster.schemas.diagnostics import MusterError, failure, note
from muster.schemas.spec import Probe, ReadyCheck


def await_answer(fleet: Fleet, job: Job, probe: Probe, secrets: Mapping[str, str], report: Report) -> bool:
    """Shows the head's log meanwhile. False if the job went wrong first. Raises if the time runs out."""
    name, head, done = fleet.state.name, fleet.nodes[0], threading.Event()
    endpoint = head.member.host.endpoint
    assert endpoint
    head.hide(secrets.values())

    def show_log() -> None:
        def on_line(text: str, transient: bool) -> None:
            if not done.is_set():
                report(Output(name, 0, text, transient))

        with contextlib.suppress(MusterError):
            node_scripts.follow(head, job.step_id, on_line, recent_only=True)

    headers = {key: Template(value).safe_substitute(secrets) for key, value in probe.headers.items()}
    in_json = {name: json.dumps(value)[1:-1] for name, value in secrets.items()}
    body = probe.body and Template(probe.body).safe_substitute(in_json)
    # A server may listen on the node's own address alone.
    asks = (
        readiness.http_script(at, probe.port, probe.path, headers, body)
        for at in (endpoint.private_address, "localhost")
    )
    check = ReadyCheck("command", " || ".join(f"(\n{ask})" for ask in asks), probe.timeout, 1, 0)
    report(Progress(name, 0, "probe", "started"))
    threading.Thread(target=show_log, daemon=True).start()
    deadline = time.monotonic() + probe.startup_timeout
    try:
        while True:
            passed, said = readiness.try_once(head, check, probe.timeout)
            status = node_scripts.StepStatus.parse(head.call("step_status", job.step_id))
            if status.kind != "running" and not status.ok:
                return False
            if passed:
                break
            if time.monotonic() > deadline:
                last = min(said.splitlines(), default="No answer in time.")  # "HTTP 503" sorts before "No connection."
                detail = f"Port {probe.port} did not answer {probe.path} within {probe.startup_timeout:g} s: {last}"
                tail = node_scripts.inspect(head, job.step_id)[1]
                fix = f"Its machines still run. See all of the log with `muster logs {name}`."
                raise failure("The service is not ready", detail + f" The log ends:\n{tail}" * bool(tail), fix)
            fleet.pause(1)
    finally:
        done.set()
    report(Progress(name, 0, "probe", "done"))
    host = f"[{endpoint.address}]" if ":" in endpoint.address else endpoint.address
    report(note("The service is ready", f"{name} answers at http://{host}:{probe.port}"))
    return True
