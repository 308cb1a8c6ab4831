"""What a cluster should be, whichever dialect said so.

These types are stored in state and in saved plans: add fields with defaults, and keep their stored names.
None of them holds a secret's value.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

Power = Literal["running", "stopped"]
BucketMode = Literal["COPY", "MOUNT", "MOUNT_CACHED"]
MAX_NODES = 2000
ANY_STORE = "bucket"  # stands for the chosen cloud's own, until a plan knows which that is


class Value(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Immutable, and stored without its defaults, so that a new field changes no fingerprint.

    An older release reads it until the new field is used, and then refuses it rather than drop that field.
    """


class Quantity(Value, frozen=True):
    amount: float
    or_more: bool = False
    per_cpu: bool = False

    def __str__(self) -> str:
        return f"{self.amount:g}{'x' if self.per_cpu else '+' if self.or_more else ''}"


class SshHost(Value, frozen=True):
    """A machine that the user already has. `name` is an address, or an alias in ~/.ssh/config."""

    name: str
    user: str | None = None
    port: int | None = None
    private_address: str | None = None  # as its peers reach it
    identity_file: str | None = None


class Resources(Value, frozen=True):
    """One acceptable kind of machine. Sizes are in GB."""

    cloud: str | None = None
    region: str | None = None
    zone: str | None = None
    accelerators: dict[str, int] = {}
    cpus: Quantity | None = None
    memory: Quantity | None = None
    instance_type: str | None = None
    use_spot: bool = False
    max_hourly_cost: float | None = None
    disk_size: int | None = None
    disk_tier: str | None = None
    images: dict[str, str] = {}  # by region; "*" stands for any
    ports: tuple[tuple[int, int], ...] = ()
    labels: dict[str, str] = {}
    idle_minutes: int | None = None
    reservation: str | None = None
    instance_profile: str | None = None
    service_account: str | None = None
    runtime_version: str | None = None  # of a TPU
    autostop_down: bool = False  # the disk may go
    autostop_waits_for: str = "jobs_and_ssh"
    host: SshHost | None = None
    wants_ml_image: bool = False  # the cloud's deep-learning image, even with no GPU, unless `images` names one
    disk_type: str | None = None  # as the cloud spells it
    disk_iops: int | None = None
    disk_throughput: int | None = None
    ebs_optimized: bool = False
    spot_max_price: str | None = None
    placement_group: str | None = None  # one that exists
    security_groups: tuple[str, ...] = ()  # beside the cluster's firewall: ids or names, or GCP's network tags
    user_data: str | None = None
    metadata: dict[str, str] = {}
    scopes: tuple[str, ...] = ()  # of the service account


class Script(Value, frozen=True):
    """With `items`, each runs in a login of its own until one fails, and `text` only shows them."""

    text: str
    watch: tuple[str, ...] | None = None  # None watches every synced file
    items: tuple[str, ...] = ()


class Role(Value, frozen=True):
    """What one kind of node runs, in a service: the head first, and a start that returns and leaves daemons."""

    name: str  # as plans show it: train.setup[NAME]
    initialize: Script | None = None  # outside any container, and followed by a new connection
    setup: Script | None = None
    start: Script | None = None
    variables: dict[str, str] = {}  # for start alone


class Container(Value, frozen=True):
    """Scripts run inside it. `run_options` are joined into one line of shell."""

    image: str
    name: str | None = None
    engine: str | None = None  # docker or podman; None takes whichever the node has
    run_options: tuple[str, ...] = ()
    always_pulls: bool = False
    keeps_entrypoint: bool = False
    detects_gpus: bool = True
    sizes_shared_memory: bool = True


class Group(Value, frozen=True):
    """Identical machines. Of the choices the cheapest wins, or the first if they are ordered."""

    name: str
    count: int
    choices: tuple[Resources, ...]
    ordered: bool = False
    role: Role | None = None
    container: Container | None = None


class Mount(Value, frozen=True):
    """A local file or folder. The target is absolute, starts with `~`, or is in a bucket. A later mount wins."""

    source: str
    target: str
    field: tuple[str, ...]
    ignore_files: tuple[str, ...] | None = None  # by name, in each folder; None is .skyignore, or else git's
    excludes: tuple[str, ...] = ()  # patterns, from the source
    takes_name: bool = False  # a source that is a file goes inside the target


class Checkout(Value, frozen=True):
    """A repository that each node clones into the scripts' folder."""

    url: str
    ref: str | None = None


class Probe(Value, frozen=True):
    """Asked on the head once run has started. $NAME in the headers and the body is filled from the secrets."""

    port: int
    path: str = "/"
    body: str | None = None  # JSON, which makes it a POST
    headers: dict[str, str] = {}
    startup_timeout: float = field(default=1200, name="patience")
    timeout: float = 15


class BucketMount(Value, frozen=True):
    """A `managed` bucket is made if it does not exist."""

    target: str
    store: str
    name: str
    prefix: str
    mode: BucketMode
    managed: bool
    persistent: bool
    read_only: bool
    is_public: bool = False  # it is in another cloud, and so is copied without credentials

    @property
    def path(self) -> str:
        return f"{self.name}/{self.prefix}".rstrip("/")

    @property
    def is_writable(self) -> bool:
        return self.mode != "COPY" and not self.read_only


class ReadyCheck(Value, frozen=True):
    """Times are in seconds."""

    kind: Literal["command", "tcp", "http"]
    target: str
    timeout: float
    interval: float
    stable_for: float


class Opening(Value, frozen=True):
    """An inbound rule. The protocol "-1" is all of them; a source is an address range or a security group's id."""

    protocol: str
    first: int
    last: int
    source: str


class Network(Value, frozen=True):
    vpc: str | None = None
    create: bool = False
    ssh_from: tuple[str, ...] = ()
    subnets: tuple[str, ...] = ()
    security_groups: tuple[str, ...] = ()
    use_internal_ips: bool = False
    ssh_proxy_command: str | None = None
    ssh_user: str | None = None
    zones: tuple[str, ...] = ()  # the cluster lands in one of them
    project: str | None = None
    openings: tuple[Opening, ...] = ()
    proxy_takes_id: bool = False  # %h is the machine's id

    def proxy_for(self, machine_id: str) -> str | None:
        command = self.ssh_proxy_command
        return command.replace("%h", machine_id) if command and self.proxy_takes_id else command


def outermost(paths: Iterable[str]) -> list[str]:
    found = set(paths)
    return sorted(path for path in found if not any(path.startswith(f"{other}/") for other in found))


class ClusterSpec(Value, frozen=True):
    name: str
    groups: tuple[Group, ...]  # the first holds the head
    script_folder: str
    mounts: tuple[Mount, ...] = ()
    buckets: tuple[BucketMount, ...] = ()
    envs: dict[str, str] = {}
    unfilled_envs: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    setup: Script | None = None
    run: Script | None = None
    power: Power = "running"
    protect: bool = False
    detach: bool = False
    ready: tuple[ReadyCheck, ...] = ()
    network: Network = Network()
    ssh_keys: tuple[str, ...] = ()
    ready_from: Literal["spec", "cloud", "nobody"] = "spec"  # `ready: []` declines the cloud's checks too
    checkout: Checkout | None = None
    probe: Probe | None = None
    head_files: tuple[str, ...] = ()  # copied from the head to the others, after its setup
    keeps_standby: bool = field(default=False, name="parks_removed")  # removed machines stop, for later use
    cloud_networks: dict[str, Network] = {}  # by cloud: takes the place of `network` if that one is chosen
    inferred_secrets: dict[str, str] = {}  # the credentials that were not listed as secrets, and where each came from

    @property
    def num_nodes(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def choices(self) -> list[Resources]:
        return [choice for group in self.groups for choice in group.choices]

    @property
    def is_service(self) -> bool:
        """If so its groups' roles say what runs, and it has no `setup` or `run` of its own."""
        return self.groups[0].role is not None

    def group(self, name: str) -> Group:
        """An empty one for a name that it lacks: a failed apply can leave machines of a group that is newer."""
        return next((group for group in self.groups if group.name == name), Group(name, 0, ()))

    @property
    def inner_mounts(self) -> list[str]:
        """The outermost of the local mounts that lie in the scripts' folder, as paths from there."""
        folder = f"{self.script_folder}/"
        return [
            target.removeprefix(folder)
            for target in outermost(m.target for m in self.mounts if m.target.startswith(folder))
        ]

    @property
    def own_buckets(self) -> list[BucketMount]:
        """Those that nodes reach through their role."""
        return [bucket for bucket in self.buckets if not bucket.is_public]

    @property
    def may_use_spot(self) -> bool:
        return any(choice.use_spot for choice in self.choices)

    @property
    def autostop(self) -> Resources | None:
        """The choice whose autostop keys hold. Idleness is the whole cluster's, so there is one."""
        return next((choice for choice in self.choices if choice.idle_minutes), None)

    def on_cloud(self, name: str, store: str) -> "ClusterSpec":
        """Settles what depends on the cloud that was chosen."""
        return replace(self.in_store(store), network=self.cloud_networks.get(name, self.network), cloud_networks={})

    def in_store(self, store: str) -> "ClusterSpec":
        """Puts the buckets that name no store in this one."""

        def settled(mount: Mount) -> Mount:
            scheme, _, path = mount.target.partition("://")
            return replace(mount, target=f"{store}://{path}") if scheme == ANY_STORE else mount

        def placed(bucket: BucketMount) -> BucketMount:
            if bucket.store in (ANY_STORE, store):
                return replace(bucket, store=store)
            return replace(bucket, is_public=bucket.mode == "COPY" and not bucket.managed)

        buckets = tuple(map(placed, self.buckets))
        mounts = sorted(map(settled, self.mounts), key=lambda mount: mount.target)
        return replace(self, buckets=buckets, mounts=tuple(mounts))

    def drops_mounts_of(self, earlier: "ClusterSpec") -> bool:
        """Whether a bucket that was mounted must be unmounted."""

        def mounted(spec: ClusterSpec) -> set[object]:
            return {(b.target, b.path, b.mode, b.read_only) for b in spec.buckets if b.mode != "COPY"}

        return not mounted(earlier) <= mounted(self)

    def seconds(self, env: str, default: int) -> int:
        """One of muster's time limits, which a spec may set in its envs."""
        text = self.envs.get(env, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else default

    @property
    def first_choice(self) -> Resources:
        return self.groups[0].choices[0]


class Overrides(Value, frozen=True):
    """What the command line says instead of the file."""

    name: str | None = None
    cloud: str | None = None
    gpus: str | None = None
    num_nodes: int | None = None
    envs: dict[str, str] = {}
    workers: dict[str, int] = {}  # by a Ray file's node type
    env_file: str | None = None
