"""One cluster's apply, from taking its lock to the end of its job."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from muster.engine.apply import purge, uploads
from muster.engine.apply.file_transfer import FileTransfer
from muster.engine.apply.hosts import HostPhase
from muster.engine.apply.jobs import Jobs
from muster.engine.apply.machines import MachineChanges
from muster.engine.apply.options import Options
from muster.engine.apply.secrets import for_masking, secret_values, with_those_on
from muster.engine.apply.setting_values import secure_setting_values
from muster.engine.cluster import Cluster
from muster.engine.events import Report
from muster.engine.files import archive, snapshots, withheld_files
from muster.engine.files.file_tree import FileTree
from muster.engine.jobs.probe import await_answer
from muster.engine.nodes import autostop
from muster.engine.nodes.environment import Environment
from muster.engine.nodes.fleet import Fleet
from muster.engine.nodes.logins import QUICK_LOGIN_TIMEOUT
from muster.engine.observe import live, recording
from muster.engine.observe.survey import survey
from muster.engine.plan import origins
from muster.engine.plan.cloud_choice import how_to_choose
from muster.engine.plan.machines import with_planned_accelerators
from muster.engine.plan.model import ON_HOSTS, ClusterPlan, StalePlan
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.keys import read_keys
from muster.engine.state.lock import now, who
from muster.engine.state.model import Applied, ClusterState, Job
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import error, failure, listed, note, raise_errors
from muster.stacks.errors import NoAccess


class ClusterApply:
    """`check`, `converge` and `follow` are called in that order. `close` may come from any thread at any time."""

    def __init__(
        self,
        plan: ClusterPlan,
        store: Store,
        tree: FileTree | None,
        spec_path: Path | None,
        report: Report,
        lock_timeout: float,
    ) -> None:
        self.plan, self._store, self._tree, self._spec_path, self._report = plan, store, tree, spec_path, report
        self._cluster = Cluster(store, plan.name, plan.cloud)
        with self._offering_other_clouds():
            self._backend = self._cluster.provisioner
        self._secrets: dict[str, str] = {}
        self._setting_values: dict[str, str] = {}
        self._fleet: Fleet | None = None
        self._transfer: FileTransfer
        self._cleanup = contextlib.ExitStack()  # in reverse, so Pulumi is dead before the lock is free
        self._transaction = self._cleanup.enter_context(Transaction(store, plan.name, plan.mode, lock_timeout))

    def close(self) -> None:
        self._cleanup.close()

    @property
    def state(self) -> ClusterState | None:
        return self._transaction.current

    @property
    def job(self) -> Job | None:
        return self.state.job if self.state else None

    def check(self, given_secrets: Mapping[str, str], options: Options) -> None:
        """Refuses a plan that no longer fits. Changes nothing but state's knowledge of the live world."""
        transaction, plan = self._transaction, self.plan
        if transaction.current and plan.repairs:
            found = survey(self._store, transaction.state)
            recording.store_observation(transaction, live.Observation(found.state, found.tails))
        elif transaction.current:
            recording.store_observation(transaction, live.observe(self._store, transaction.state))
        if (transaction.current.basis() if transaction.current else None) != plan.basis:
            detail = f"The state of {plan.name}, or one of its machines, has changed since it was made."
            raise StalePlan(error("The plan is stale", detail, "Plan again."))
        if self._tree:
            raise_errors(self._tree.diagnostics)
            self._tree = withheld_files.as_planned(self._tree, plan, transaction.current)
            if fingerprint(self._tree.manifest) != plan.files:
                detail = f"The files that {plan.name} syncs have changed since it was made."
                raise failure("The plan is stale", detail, "Plan again, or apply from the folder that it was made in.")
            for entry in self._tree.entries.values():
                if entry.counts and not archive.is_unchanged(entry):
                    raise archive.changed_since_plan(entry.source)
        if plan.uses_snapshot:
            keys = read_keys(self._store, plan.name)
            self._tree = snapshots.restore(self._store, transaction.state, keys, self._scratch())
        self._secrets = secret_values(plan, self._spec_path, given_secrets)
        self._setting_values = secure_setting_values(plan, transaction, self._spec_path, given_secrets)
        self._transfer = FileTransfer(plan, transaction, self._tree, options.allow_overwrite, self._report)
        self._cleanup.callback(self._transfer.close)
        if self._transfer.needs_check and self.state and self.state.established:
            with self._impatient_fleet() if self._moves_nodes else contextlib.nullcontext(self._connected()) as fleet:
                self._transfer.check(fleet.nodes, must_answer=False)

    @property
    def _moves_nodes(self) -> bool:
        """Whether the machines, or the way to them, change before the files are sent."""
        return any(change.type not in ON_HOSTS for change in self.plan.changes)

    def converge(self, options: Options) -> None:
        """Makes every change, starts the run and frees the lock."""
        plan, transaction = self.plan, self._transaction
        deviations = transaction.current.deviations if transaction.current else ()
        machines = MachineChanges(
            self._cluster, plan, transaction, self._report, self._setting_values, options, deviations
        )
        self._cleanup.callback(machines.close)
        with (
            contextlib.closing(transaction),
            autostop.holding(self._hold_autostop),
            machines.removed_on_failure(),
        ):
            drops_mounts = transaction.current and plan.spec.drops_mounts_of(transaction.state.spec)
            if drops_mounts and not options.abandon_uploads:
                with self._impatient_fleet() as fleet:
                    self._jobs(fleet).await_uploads()  # while the role still allows them
            if any(change.is_infrastructure for change in plan.changes):
                with self._offering_other_clouds():
                    machines.apply(lambda: self._wind_down(options))
            if plan.mode == "destroy":
                purge.forget_cluster(transaction)
                return
            state = self._signed(self._state_as_planned())
            if plan.change("settings"):  # which may be the way to the nodes
                state = self._cluster.refresh_machines(state)
            transaction.save(state)
            self._store_files()
            if not machines.wait_until_running(detach=options.detach):
                return
            if any(change.type in ON_HOSTS for change in plan.changes):
                self._change_hosts(options)

    def _state_as_planned(self) -> ClusterState:
        state = replace(self._transaction.state, spec=self.plan.spec, origin=self.plan.origin)
        return with_planned_accelerators(state, self.plan.machines)

    def _signed(self, state: ClusterState) -> ClusterState:
        """Says who applied which commit. A recovery applies none, and uses up a try once it has machines."""
        if self.plan.recovers and state.job:
            return replace(state, job=replace(state.job, recoveries=state.job.recoveries + 1))
        if self.plan.mode != "apply" or not self._spec_path:
            return state
        project, commit = origins.checkout_of(origins.project_root(self._spec_path))
        applied = Applied(who(), now(), commit) if self.plan.changes else state.applied
        return replace(state, project=project or state.project, applied=applied)

    def _store_files(self) -> None:
        plan, transaction = self.plan, self._transaction
        if not self._tree or plan.held or plan.uses_snapshot:
            return
        if plan.change("sync") or plan.change("bucket"):
            uploads.upload(transaction, self._backend, self._tree, self._report, everything=plan.resends_files)
        is_wanted = (plan.spec.detach or plan.spec.may_use_spot) and plan.spec.mounts
        sends_git = any(change.type in ("sync", "initialize", "setup", "start", "run") for change in plan.changes)
        if is_wanted and (sends_git or not snapshots.has(transaction, self._tree)):
            keys = read_keys(self._store, plan.name)
            snapshots.keep(transaction, keys, self._tree, self._scratch(), anew=plan.resends_files)

    def _scratch(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="muster-")))

    def _hold_autostop(self, seconds: int) -> None:
        state = self._transaction.current
        if self.plan.changes and state and state.spec.autostop and self.plan.mode != "destroy":
            with self._impatient_fleet() as fleet:
                autostop.hold(fleet, seconds)

    def waits(self, options: Options) -> bool:
        """Whether `follow` is to be called."""
        spec = self.plan.spec
        return self.plan.mode == "apply" and not options.detach and bool(spec.probe or not spec.detach)

    def follow(self) -> Job | None:
        job = self.job
        if not (job and job.status == "running"):
            return job
        fleet, probe = self._connected(), self.plan.spec.probe
        if probe and await_answer(fleet, job, probe, self._secrets, self._report):
            return job
        return self._jobs(fleet).follow(job)

    @contextlib.contextmanager
    def _offering_other_clouds(self) -> Iterator[None]:
        try:
            yield
        except NoAccess as problem:
            if not (others := self.plan.other_clouds):
                raise
            detail = f"muster chose {self.plan.cloud} for {self.plan.name}, whose spec also fits {listed(others)}."
            raise NoAccess(
                *problem.diagnostics, note("Another cloud would do", detail, how_to_choose(others))
            ) from None

    def _jobs(self, fleet: Fleet) -> Jobs:
        return Jobs(self.plan, self._transaction, fleet, self._report)

    def _new_fleet(self, login_timeout: float | None = None, state: ClusterState | None = None) -> Fleet:
        return self._cluster.connect(state or self._transaction.state, login_timeout)

    def _impatient_fleet(self) -> contextlib.closing[Fleet]:
        """For work that goes on without a node that does not answer."""
        return contextlib.closing(self._new_fleet(QUICK_LOGIN_TIMEOUT))

    def _connected(self) -> Fleet:
        if not self._fleet:
            self._fleet = self._new_fleet(state=self._state_as_planned())  # `check` connects before that is stored
            self._cleanup.callback(self._fleet.close)
        return self._fleet

    def _wind_down(self, options: Options) -> None:
        with self._impatient_fleet() as fleet:
            self._jobs(fleet).wind_down()
            if not options.abandon_uploads:
                self._jobs(fleet).await_uploads()

    def _change_hosts(self, options: Options) -> None:
        plan, fleet = self.plan, self._connected()
        jobs, environment = self._jobs(fleet), Environment(fleet)
        if plan.change("run") and jobs.had_finished():
            plan = replace(plan, changes=tuple(change for change in plan.changes if change.type != "run"))
        self._secrets = with_those_on(fleet.nodes[0], plan, self._secrets)
        job, masks = jobs.upcoming(), for_masking(plan.spec, self._secrets)
        variables = environment.for_job(job.number, job.task_id) if job else ""
        if self._moves_nodes or (plan.change("run") and self.job and self.job.live):
            self._transfer.check(fleet.nodes, must_answer=True)
        if plan.change("run"):
            jobs.give_way()
        for_setup = variables + environment.for_step("setup", self._secrets)
        HostPhase(
            plan,
            self._transaction,
            self._backend,
            fleet,
            environment,
            self._report,
            tree=self._tree,
            transfer=self._transfer,
            secrets=masks,
            setup_environment=for_setup,
            scratch=self._scratch,
        ).apply()
        if plan.change("sync"):
            snapshots.drop_unused(self._transaction)
        if plan.change("run") and job:
            is_followed = self.waits(options) and not plan.spec.probe
            jobs.start(job, variables + environment.for_step("run", self._secrets), masks, is_followed=is_followed)
        elif plan.change("run"):
            self._transaction.update(job=None)
