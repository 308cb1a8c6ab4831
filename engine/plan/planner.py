"""The planner: a pure function of a spec, stored state, the files' signatures and a cloud's light half."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from muster.engine.files.withheld_files import leftovers
from muster.engine.plan import machines as infrastructure
from muster.engine.plan.costs import with_stored_prices
from muster.engine.plan.model import Change, ClusterPlan, Mode
from muster.engine.plan.scripts import changed_paths
from muster.engine.plan.steps import StepPlanner
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState, Machine, Manifest, Origin, hourly_cost, members_of
from muster.engine.state.step_fingerprints import access_fingerprint
from muster.schemas.diagnostics import Diagnostic, counted, error, listed, note, raise_errors, warning
from muster.schemas.spec import ClusterSpec
from muster.stacks.machines import Shape
from muster.stacks.provider import Candidate, Catalog, Proposal

STEPS = ("sync", "setup", "run")
_WORK = (*STEPS, "checkout", "mount", "initialize", "container", "start")


class Request(Struct, frozen=True):
    """`files` is None for `stop`, `start` and `destroy`, which go by what was last applied."""

    spec: ClusterSpec
    origin: Origin
    files: Manifest | None
    mode: Mode = "apply"
    replace: frozenset[str] = frozenset()
    rerun: frozenset[str] = frozenset()
    recovers: bool = False
    withheld: frozenset[str] = frozenset()  # the credential files that are left out of `files`


def make_plan(request: Request, state: ClusterState | None, cloud: Catalog) -> tuple[ClusterPlan, list[Diagnostic]]:
    """Returns the plan with its warnings, or raises MusterError."""
    if request.files is not None and (once_sent := leftovers(request.spec, request.files, request.withheld, state)):
        request = replace(request, files=request.files | once_sent)
    if state and state.autostopped and request.mode == "apply" and request.spec.power == state.spec.power == "running":
        plan, diagnostics = _plan(request, _as_if_awake(state), cloud)
        if all(change.type == "settings" for change in plan.changes):
            diagnostics.append(note("Stopped by autostop", f"The next change to {state.name} starts it again."))
            costs = {"cost_before": state.hourly_cost, "cost_after": state.hourly_cost}
            return replace(plan, basis=state.basis(), machines=state.machines, **costs), diagnostics
    return _plan(request, state, cloud)


def _as_if_awake(state: ClusterState) -> ClusterState:
    booted = {"access": access_fingerprint(state.spec, state.members), "ready": fingerprint(state.spec.ready)}
    state = state.with_hosts({member.id: replace(member.host, **booted) for member in state.members})
    return replace(state, machines=tuple(replace(m, id=m.id or m.key, power="running") for m in state.machines))


def _plan(request: Request, state: ClusterState | None, cloud: Catalog) -> tuple[ClusterPlan, list[Diagnostic]]:
    spec, basis = request.spec, state.basis() if state else None
    if state and not state.established and request.mode == "apply":
        state = None  # nothing has run there, so apply clears it away and starts over
    proposal = with_stored_prices(_propose(request, state, cloud), state)
    diagnostics = list(proposal.diagnostics)
    raise_errors(diagnostics)
    if request.mode == "apply":
        spec = _with_default_checks(spec, proposal, state)
        request = replace(request, spec=spec)
    candidate = proposal.candidates[0]
    machines, changes = infrastructure.MachinePlanner(
        spec, state, cloud, candidate, request.mode, request.replace
    ).plan()
    others = list(infrastructure.resource_changes(spec.name, state, proposal.resources))
    changes = changes + others if request.mode == "destroy" else others + changes
    changes += infrastructure.repairs(state, changes) if state and request.mode != "destroy" else ()
    changes += infrastructure.unfinished_changes(state, changes)

    steps = None
    held: list[str] = []
    if request.mode != "destroy" and spec.power == "running":
        steps, held = _plan_steps(request, _as_left_by(changes, state), machines)
        changes += _allowed_steps(request, steps, diagnostics)
    changes += _settings_change(spec, state)
    resumes_job = bool(steps and steps.resumes_job)
    if state and state.job and state.job.live and not resumes_job:
        harmful = ("run", "mount") if spec.drops_mounts_of(state.spec) else ("run",)
        changes = [_interrupting(change) if change.disrupts or change.type in harmful else change for change in changes]
    if state and state.spec.is_service:
        changes = _with_service_risks(changes, state, machines)
    if held:
        detail = f"The detached job keeps the files that it started with: {listed(held)}."
        diagnostics.append(note(f"{counted(len(held), 'changed file')} held", detail, "Send them with --rerun run."))
    diagnostics += _objections(request, state, cloud, proposal, changes)
    raise_errors(diagnostics)
    plan = ClusterPlan(
        mode=request.mode,
        cloud=cloud.name,
        origin=request.origin,
        spec=spec,
        basis=basis,
        candidates=proposal.candidates,
        machines=machines,
        resources=proposal.resources,
        changes=tuple(changes),
        files=_files_fingerprint(request, steps),
        held=tuple(held),
        setup=steps.setup_inputs if steps else None,
        scripts=steps.service_inputs if steps else {},
        run=steps.run_inputs if steps else None,
        resumes_job=resumes_job,
        rechecks_job=bool(steps and steps.rechecks_job),
        wakes=bool(state and state.autostopped),
        recovers=request.recovers,
        uses_snapshot=request.recovers or bool(held and any(change.type == "sync" for change in changes)),
        resends_files="sync" in request.rerun,
        cost_before=state.hourly_cost if state else 0.0,
        cost_after=hourly_cost(machines),
    )
    return plan, diagnostics


def _files_fingerprint(request: Request, steps: StepPlanner | None) -> str | None:
    if steps and steps.files is request.files:
        return steps.scripts.files_fingerprint  # which takes a while for many files
    return None if request.files is None else fingerprint(request.files)


def _shapes(state: ClusterState) -> dict[str, Shape]:
    return {machine.group: machine.shape for machine in sorted(state.machines, key=lambda machine: not machine.standby)}


def _propose(request: Request, state: ClusterState | None, cloud: Catalog) -> Proposal:
    current = Candidate(state.site, _shapes(state)) if state else None
    if state and current and (request.mode != "apply" or (request.recovers and state.machines)):
        return Proposal((current,), () if request.mode == "destroy" else state.resources)
    return cloud.propose(request.spec, current, state.spec if state else None)


def _with_default_checks(spec: ClusterSpec, proposal: Proposal, state: ClusterState | None) -> ClusterSpec:
    """A cluster keeps the cloud's checks as it first got them, so that a newer muster makes no diff."""
    if spec.ready or spec.ready_from == "nobody" or not proposal.ready:
        return spec
    checks = state.spec.ready if state and state.spec.ready_from == "cloud" else proposal.ready
    return replace(spec, ready=checks, ready_from="cloud")


def _as_left_by(changes: list[Change], state: ClusterState | None) -> ClusterState | None:
    """A job does not survive the restart of a machine, and is owed again."""
    if state and state.job and state.job.live and any(change.disrupts for change in changes):
        return replace(state, job=replace(state.job, status="cancelled", interrupted=True))
    return state


def _plan_steps(
    request: Request, state: ClusterState | None, machines: tuple[Machine, ...]
) -> tuple[StepPlanner, list[str]]:
    """Also returns the changed files that are held back from a detached job."""
    spec, members = request.spec, list(members_of(machines))
    applied = state.manifests.get(state.files or "", {}) if state else {}
    rerun = request.rerun
    if spec.checkout and "sync" in rerun:  # which may bring another commit, that no fingerprint knows of
        rerun |= {"setup", "run"}
    fresh = StepPlanner(spec, state, members, applied if request.files is None else request.files, rerun)
    if not (spec.detach and state and state.job and spec.mounts == state.spec.mounts) or rerun:
        return fresh, []
    kept = StepPlanner(spec, state, members, applied, rerun)
    named = [script for script in (spec.setup, spec.run) if script and script.watch is not None]
    # Mending what has drifted on a node is no reason to let the new files through.
    sound = [replace(m, host=replace(m.host, edited=(), unmounted=())) for m in members]
    owed = StepPlanner(spec, state, sound, applied, rerun).changes()
    if any(kept.scripts.watched(s) != fresh.scripts.watched(s) for s in named) or any(c.type in _WORK for c in owed):
        return fresh, []
    held = (path for path in changed_paths(applied, fresh.files) if path not in request.withheld)
    return kept, [kept.scripts.short(path) for path in held]


def _allowed_steps(request: Request, steps: StepPlanner, diagnostics: list[Diagnostic]) -> list[Change]:
    changes = steps.changes()
    job = steps.state.job if steps.state else None
    if request.mode == "start" and job and job.status == "failed" and steps.repeats_job:
        diagnostics.append(
            note("The job failed", f"Job {job.number} does not run again.", "Repeat it with `muster apply`.")
        )
        changes = [change for change in changes if change.type != "run"]
    # `start` reads no files, so all that it may run is the very job or service that the stop interrupted.
    allowed = ("mount", "start", *["run"] * steps.repeats_job)
    if request.files is None and any(change.type in _WORK and change.type not in allowed for change in changes):
        detail = "The nodes lack files or steps of the spec, so nothing will run on them."
        diagnostics.append(warning("An apply is still owed", detail, "Run `muster apply` with the spec."))
        return [change for change in changes if change.type not in _WORK]
    for name, script in (("setup", request.spec.setup), ("run", request.spec.run)):
        if request.files is not None and script and steps.scripts.watches_nothing(script):
            detail = f"No synced file matches watch.{name}, so no edit will repeat that step."
            diagnostics.append(warning("Nothing is watched", detail, "Check the patterns.", at=("watch", name)))
    return changes


def _settings_change(spec: ClusterSpec, state: ClusterState | None) -> list[Change]:
    """A new cluster shows these only for a proxy command, which runs on the machine that applies."""

    def settings(of: ClusterSpec) -> dict[str, object]:
        network = of.network
        return {
            "protect": of.protect,
            "detach": of.detach,
            "ssh_proxy_command": network.ssh_proxy_command,
            "ssh_user": network.ssh_user,
        }

    address, after = f"{spec.name}.settings", settings(spec)
    if state is None:
        reason = "its proxy command runs on this machine"
        return [Change(address, "settings", "create", reason, None, after)] if spec.network.ssh_proxy_command else []
    before = settings(state.spec)
    changed = [name for name in before if before[name] != after[name]]
    return [Change(address, "settings", "update", f"{listed(changed)} changed", before, after)] if changed else []


def _with_service_risks(changes: list[Change], state: ClusterState, machines: tuple[Machine, ...]) -> list[Change]:
    serving = {member.id: member.machine.address(state.name) for member in state.members if member.host.serving}
    addresses, ranks = set(serving.values()), {member.rank for member in members_of(machines) if member.id in serving}

    def stops_it(change: Change) -> bool:
        if change.disrupts:
            return change.address in addresses
        return change.type in ("start", "container") and not ranks.isdisjoint(change.ranks)

    return [_interrupting(c) if stops_it(c) and "interrupts_job" not in c.risks else c for c in changes]


def _interrupting(change: Change) -> Change:
    return replace(change, risks=(*change.risks, "interrupts_job"))


def _objections(
    request: Request, state: ClusterState | None, cloud: Catalog, proposal: Proposal, changes: list[Change]
) -> Iterator[Diagnostic]:
    losses = [change for change in changes if "loses_disk" in change.risks]
    lost = [change.address for change in losses if change.type != "container"]
    stored = state.machines if state else ()
    shared = {m.address(request.spec.name) for m in stored if cloud.capabilities(m.shape).is_shared}
    left = [c.address for c in changes if c.action in ("delete", "replace") and c.address in shared]
    emptied = [change.address for change in losses if change.type == "container"]
    harms = {"lose the disk of": lost, "leave": [] if lost else left, "lose what was written in": emptied}
    if request.spec.protect or (state and state.spec.protect):
        fix = "Apply `protect: false` by itself first."
        for harm, victims in harms.items():
            if victims:
                yield error("Cluster is protected", f"This would {harm} {listed(victims)}.", fix, at=("protect",))
    stops = request.spec.power == "stopped" and request.mode != "destroy"
    shapes = (shape for candidate in proposal.candidates for shape in candidate.shapes.values())
    reasons = (cloud.capabilities(shape).why_no_stop for shape in shapes)
    if stops and (reason := next(filter(None, reasons), None)):
        yield error("Cannot stop", reason, "Use `muster destroy` instead.", at=("power",))
    gone = [change.address for change in changes if change.action in ("create", "replace")]
    if request.mode == "start" and gone:
        yield error(
            "Cannot start", f"{listed(gone)}: no machine exists that can run.", "Run `muster apply` with the spec."
        )
    if state and not state.established and request.mode in ("stop", "start"):
        yield error(f"Cannot {request.mode}", "The first apply did not finish.", "Apply again, or destroy the cluster.")
    if request.rerun and request.spec.power == "stopped":
        yield error("Cannot rerun", "The cluster is to be stopped.", "Set `power: running`.", at=("power",))
