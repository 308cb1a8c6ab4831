"""The SSH phase of an apply: each host by itself, with no barrier, up to the start of the job."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from muster.engine.apply.file_transfer import FileTransfer
from muster.engine.apply.host_scripts import HostScripts
from muster.engine.events import Progress, Report
from muster.engine.files.file_tree import FileTree
from muster.engine.nodes import autostop, buckets, container, head_files, readiness, tools
from muster.engine.nodes.environment import Environment
from muster.engine.nodes.fleet import Fleet, in_parallel, succeeded
from muster.engine.nodes.node import Call, Node
from muster.engine.plan.model import ClusterPlan
from muster.engine.plan.scripts import NOT_MADE, has_had_container, script_of
from muster.engine.plan.steps import buckets_fingerprint, checkout_fingerprint
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import HOST_SCRIPTS, Host, HostScript, SetupRecord
from muster.engine.state.step_fingerprints import access_fingerprint, container_fingerprint, container_targets
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, counted
from muster.stacks.provider import Backend, HasBuckets


@dataclass
class HostPhase:
    plan: ClusterPlan
    transaction: Transaction
    backend: Backend
    fleet: Fleet
    environment: Environment
    report: Report
    tree: FileTree | None
    transfer: FileTransfer
    secrets: dict[str, str]
    setup_environment: str
    scratch: Callable[[], Path]
    _hosts: dict[str, Host] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._owed = {(change.type, rank) for change in self.plan.changes for rank in change.ranks}
        self._access = access_fingerprint(self.plan.spec, self.transaction.state.members)
        self._scripts = HostScripts(self.plan.name, self.setup_environment, self.secrets, self.report)
        self._head_files: Path | None = None

    def apply(self) -> None:
        """Hosts that fail do not stop the others, and what each has finished is stored either way."""
        self._store_intent()
        nodes = self.fleet.nodes
        results: list[MusterError | None] = []
        if self.plan.spec.is_service:  # whose other nodes join the head
            results, nodes = in_parallel(nodes[:1], self._lead), nodes[1:]
        results += [] if any(results) else in_parallel(nodes, self._prepare)
        self.transfer.finish()
        self.transaction.save(self.transaction.state.with_hosts(self._hosts))
        succeeded(results)

    def _owes(self, step: str, rank: int) -> bool:
        return (step, rank) in self._owed

    def _store_intent(self) -> None:
        state, plan = self.transaction.state, self.plan
        if self.tree and plan.change("sync"):
            key = fingerprint(self.tree.manifest)
            state = replace(state, files=key, manifests=state.manifests | {key: self.tree.manifest})
        setups, suffix = dict(state.setups), uuid.uuid4().hex[:12]
        keys = {id(inputs): fingerprint(inputs) for inputs in (plan.setup, *plan.scripts.values())}
        for member in state.members:
            host, group = member.host, member.machine.group
            for kind in HOST_SCRIPTS:
                record, inputs = getattr(host, kind), plan.inputs_of(group, kind)
                if inputs and self._owes(kind, member.rank):
                    setups[key := keys[id(inputs)]] = inputs
                    # One that was never seen to end keeps its id, and so is followed again and not repeated.
                    is_undone = kind != "initialize" and self._owes("container", member.rank)
                    if is_undone or not (record and (record.inputs, record.status) == (key, "started")):
                        host = replace(host, **{kind: SetupRecord(f"{kind}-{suffix}", key, "started")})
                elif not script_of(plan.spec, group, kind):
                    host = replace(host, **{kind: None})
            if self._owes("container", member.rank):  # the old one may go, and the spec then go back
                host = replace(host, container="unfinished" if has_had_container(host) else NOT_MADE)
            # Until its sync has ended a host holds no known set of files, even if the local ones go back.
            self._hosts[member.id] = replace(host, files=None) if self._owes("sync", member.rank) else host
        commits = {} if plan.resends_files else state.commits
        self.transaction.save(replace(state.with_hosts(self._hosts), setups=setups, commits=commits))

    def _bucket_place(self, bucket: str) -> str:
        assert isinstance(self.backend, HasBuckets)
        return self.backend.bucket_place(self.transaction.state.identity, bucket)

    def _note(self, node: Node, **fields: object) -> None:
        self._hosts[node.member.id] = replace(self._hosts[node.member.id], **fields)

    @contextlib.contextmanager
    def _step(self, node: Node, step: str) -> Iterator[list[str]]:
        detail: list[str] = []
        self.report(Progress(self.plan.name, node.rank, step, "started"))
        try:
            yield detail
        except MusterError:
            self.report(Progress(self.plan.name, node.rank, step, "failed"))
            raise
        self.report(Progress(self.plan.name, node.rank, step, "done", "".join(detail)))

    def _lead(self, head: Node) -> None:
        self._prepare(head)
        if self.plan.spec.head_files and any(kind in HOST_SCRIPTS and rank for kind, rank in self._owed):
            self._head_files = self.scratch() / "head.tar"
            head_files.pack(head, self.plan.spec.head_files, self._head_files)

    def _prepare(self, node: Node) -> None:
        plan, group = self.plan, node.member.machine.group
        node.hide(self.secrets.values())
        owed = [
            inputs for kind in HOST_SCRIPTS if self._owes(kind, node.rank) and (inputs := plan.inputs_of(group, kind))
        ]
        self._get_ready(node, [self._making_way(node)] if plan.change("run") or owed else [])
        self._send_files(node)
        if self._owes("checkout", node.rank):  # after the sync, which may remove what an earlier workdir put there
            with self._step(node, "sync"):
                self.transfer.check_out(node)
                self._note(node, checkout=checkout_fingerprint(plan.spec))
        self._mount(node)
        if self._owes("sync", node.rank) or self._owes("mount", node.rank):
            container.report_kept_edits(node, self.report)
        if self._run_script(node, "initialize"):
            node.close()  # so that a group which the user has just joined takes effect
        if self._owes("container", node.rank):
            with self._step(node, "container"):
                container.set_container(node, plan.spec, container_targets(plan.spec), self.secrets)
                self._note(node, container=container_fingerprint(plan.spec, group))
        if self._head_files and owed:
            head_files.unpack(node, self._head_files)
        scripts = "\n".join(inputs.script for inputs in (*owed, plan.run if plan.change("run") else None) if inputs)

        def say(said: str) -> None:
            self.report(Progress(plan.name, node.rank, "setup", "started", said))

        tools.provide(node, scripts, say, self.setup_environment)
        self._run_script(node, "setup")
        self._run_script(node, "start")

    def _making_way(self, node: Node) -> Call:
        job, plan = self.transaction.state.job, self.plan
        keep = [job.step_id] if job and (plan.resumes_job or not plan.change("run")) else []
        return ["make_way", *keep, *(record.id for record in self._hosts[node.member.id].records)]

    def _get_ready(self, node: Node, once_ready: list[Call]) -> None:
        spec, must_wait = self.plan.spec, self._owes("ready", node.rank)
        with self._step(node, "connect"):
            holding = [["hold_autostop", str(autostop.HOLD_SECONDS)]] if spec.autostop else []
            node.call_in_turn([*self.environment.calls_for(node), *holding, *([] if must_wait else once_ready)])
            self._note(node, host_key=node.host_key, access=self._access)
        if must_wait:
            with self._step(node, "ready"):
                for check in spec.ready:
                    readiness.wait_until_ready(node, check, self.fleet.pause)
                self._note(node, ready=fingerprint(spec.ready))
            node.call_in_turn(once_ready)

    def _send_files(self, node: Node) -> None:
        plan = self.plan
        if self.transfer.syncs_to(node):
            with self._step(node, "sync") as detail:
                detail.append(counted(self.transfer.send(node), "file") + " sent")
                if self._owes("sync", node.rank):
                    self._note(node, files=self.transaction.state.files, edited=())
                if any(mount.target == "~" or mount.target.startswith("~/.ssh") for mount in plan.spec.mounts):
                    self.environment.configure(node)  # its lines in ~/.ssh may just have been overwritten

    def _mount(self, node: Node) -> None:
        plan = self.plan
        if self._owes("mount", node.rank):
            with self._step(node, "mount"):
                state = self.transaction.state
                files = state.manifests.get(state.files or "", {})
                wanted = buckets_fingerprint(plan.spec, files)
                if node.member.host.buckets == wanted:  # so what was copied stays as it is
                    node.call("restore_buckets")
                else:
                    buckets.set_buckets(node, plan.spec, self._bucket_place, files, self.transfer.overwrites)
                self._note(node, buckets=wanted, unmounted=())

    def _run_script(self, node: Node, kind: HostScript) -> bool:
        record = getattr(self._hosts[node.member.id], kind)
        if not (self._owes(kind, node.rank) and (inputs := self.plan.inputs_of(node.member.machine.group, kind))):
            return False
        with self._step(node, kind):
            record, problem = self._scripts.run(node, kind, record, inputs)
            self._note(node, **{kind: record}, **({"serving": not problem} if kind == "start" else {}))
            if problem:
                raise problem
        return True
