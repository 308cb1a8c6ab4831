"""What runs on the nodes, and how muster tells that it is ready."""

from typing import Literal

from msgspec import field

from muster.schemas.spec.value import Value


class Script(Value, frozen=True):
    """A shell script. With `items`, each runs in its own login until one fails, and `text` only shows them."""

    text: str
    watch: tuple[str, ...] | None = None  # None watches every synced file
    items: tuple[str, ...] = ()


class Role(Value, frozen=True):
    """The scripts of one kind of node in a service. The head goes first, and `start` returns, leaving daemons."""

    name: str  # as plans show it: train.setup[NAME]
    initialize: Script | None = None  # outside any container, and followed by a new connection
    setup: Script | None = None
    start: Script | None = None
    variables: dict[str, str] = {}  # for start alone


class Container(Value, frozen=True):
    """The container that scripts run in. `run_options` are joined into one line of shell."""

    image: str
    name: str | None = None
    engine: str | None = None  # docker or podman; None takes whichever the node has
    run_options: tuple[str, ...] = ()
    always_pulls: bool = False
    keeps_entrypoint: bool = False
    detects_gpus: bool = True
    sizes_shared_memory: bool = True


class Probe(Value, frozen=True):
    """A request sent on the head once run has started. $NAME in its headers and body is filled from the secrets."""

    port: int
    path: str = "/"
    body: str | None = None  # JSON, which makes it a POST
    headers: dict[str, str] = {}
    startup_timeout: float = field(default=1200, name="patience")
    timeout: float = 15


class ReadyCheck(Value, frozen=True):
    """A check that must pass on each node before any step. Times are in seconds."""

    kind: Literal["command", "tcp", "http"]
    target: str
    timeout: float
    interval: float
    stable_for: float
