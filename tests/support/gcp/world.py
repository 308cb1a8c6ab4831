"""The project's state, and what the handlers of all services share."""

import base64
import hashlib
import ipaddress
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tests.support.gcp.refusals import Mistake, Refusal, invalid, not_found

PROJECT, PROJECT_NUMBER = "lab-project", "123456789012"
HOME = f"projects/{PROJECT}"
DEFAULT_ACCOUNT = f"{PROJECT_NUMBER}-compute@developer.gserviceaccount.com"
COMPUTE = "https://www.googleapis.com/compute/v1/"
HANDLERS = {}
_UNWATCHED_SECONDS = 2  # after which an operation finishes though nobody polls it


def answers(*methods):
    def register(handler):
        HANDLERS.update(dict.fromkeys(methods, handler))
        return handler

    return register


@dataclass(frozen=True)
class Call:
    method: str
    params: dict
    body: dict
    token: str
    path: str  # what follows the API's version
    request: object = field(repr=False, compare=False)
    media: bytes = field(default=b"", repr=False)

    @property
    def parent(self):
        """The path without its last segment: for a verb such as start, the resource."""
        return self.path.rpartition("/")[0]


@dataclass
class Pending:
    method: str
    finish: object
    since: float = field(default_factory=time.monotonic)
    polls: int = 0


def now():
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def last(link):
    return link.rpartition("/")[2]


def relative(link):
    """A full, partial or project-less link to a Compute resource, as a key of `resources`."""
    match = re.search(r"(?:^|/)(projects/.*)", link)
    return match[1] if match else f"{HOME}/{link}"


def region_of(zone):
    return zone.rpartition("-")[0]


def fingerprint(value):
    return base64.b64encode(hashlib.sha256(json.dumps(value or None, sort_keys=True).encode()).digest()[:8]).decode()


def check_labels(labels):
    for key, value in (labels or {}).items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key):
            raise invalid("resource.labels", "", f"Label key '{key}' violates format constraints.")
        if not re.fullmatch(r"[a-z0-9_-]{0,63}", value):
            raise invalid("resource.labels", "", f"Label value '{value}' violates format constraints.")
    if len(labels or {}) > 64:
        raise invalid("resource.labels", "", "A resource can have at most 64 labels.")


def check_tags(tags):
    for tag in tags or ():
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", tag):
            raise invalid("resource.tags.items", tag, "Must be a match of regex '[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?'")


def matches(item, expression):
    """Compute's filters, as far as terms of the form a.b=value or a.b!=value that must all hold."""
    text = re.sub(r"[()]|\bAND\b", " ", expression or "")
    term = r'([\w.-]+) *(!?=) *"?([^\s"]+)"?'
    if re.sub(term, "", text).strip():
        raise Mistake(f"the emulator does not understand the filter {expression!r}")
    for path, operator, wanted in re.findall(term, text):
        value = item
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if ((json.dumps(value) if isinstance(value, bool) else str(value)) == wanted) != (operator == "="):
            return False
    return True


class World:
    def __init__(self):
        self.lock = threading.RLock()
        self.resources = {}  # by path: projects/P/global/networks/N, projects/P/locations/Z/nodes/N, b/BUCKET
        self.policies, self.objects, self.uploads = {}, {}, {}
        self.operations, self.pending = {}, {}
        self.exhausted, self.disabled, self.unavailable, self.held = set(), set(), set(), set()
        self.quotas, self.project_metadata, self.tpu_types = {}, {}, {}
        self.denied = set()  # (bucket, permission) that the user lacks
        self.require_os_login = self.forbid_serial_logging = False
        self.page_size, self.polls_needed = 2, 1
        self.serial_output = "Ubuntu 24.04 LTS ttyS0\n"
        self.machines = self.url = None
        self._numbers, self._addresses = itertools.count(10**15), itertools.count()

    def number(self):
        return str(next(self._numbers))

    def address(self, block="198.18.0.0/15"):
        """Never the same twice, and in no order. The default block is reserved for tests, and routed nowhere."""
        network = ipaddress.ip_network(block)
        return str(network[2 + (next(self._addresses) * 157 + 90) % (min(network.num_addresses, 4096) - 4)])

    def add(self, path, **fields):
        """Stores a Compute resource, with the fields that all of them have. The path may omit the project."""
        path = relative(path)
        _, project, scope, place, *rest = path.split("/")
        common = {"id": self.number(), "name": last(path), "selfLink": COMPUTE + path, "creationTimestamp": now()}
        if scope != "global" and rest:
            common[scope[:-1]] = f"{COMPUTE}projects/{project}/{scope}/{place}"
        self.resources[path] = common | fields | {key: common[key] for key in ("region", "zone") if key in common}
        return self.resources[path]

    def get(self, path):
        if path not in self.resources:
            raise not_found(path)
        return self.resources[path]

    def vacant(self, path):
        if path in self.resources:
            raise Refusal(409, f"The resource '{path}' already exists")
        return path

    def under(self, collection):
        return [item for path, item in sorted(self.resources.items()) if path.rpartition("/")[0] == collection]

    def every(self, kind):
        return [item for path, item in sorted(self.resources.items()) if path.split("/")[-2] == kind]

    def page(self, call, items, key="items", size=None):
        size = size or self.page_size
        size = min(size, int(call.params.get("maxResults") or call.params.get("pageSize") or 0) or size)
        if not (token := re.fullmatch(r"from-(\d+)", call.params.get("pageToken") or "from-0")):
            raise Mistake(f"{call.method} was given a page token that it never issued")
        end = int(token[1]) + size
        return {key: items[end - size : end], "nextPageToken": f"from-{end}" if end < len(items) else None}

    def poll(self, path):
        if path not in self.operations:
            raise not_found(path)
        if path in self.pending:
            self.pending[path].polls += 1
            self.settle()
        return self.operations[path]

    def settle(self):
        for path, pending in list(self.pending.items()):
            due = pending.polls >= self.polls_needed or time.monotonic() > pending.since + _UNWATCHED_SECONDS
            if due and pending.method not in self.held:
                del self.pending[path]
                pending.finish()
