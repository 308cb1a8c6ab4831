"""The protocol of a bucket that holds state, and its errors.

None of these is a CloudError: trouble with the store is no reason to try another zone, or to purge a cluster.
"""

from typing import NamedTuple, Protocol

from muster.schemas.diagnostics import MusterError, error, failure

ABSENT = "absent"
"""The version of an object that does not exist."""


class StoredObject(NamedTuple):
    content: bytes | None
    version: str


class VersionMismatch(Exception):
    """A conditional write was refused."""


class StoreUnavailable(MusterError):
    """A failure that is worth a retry. A write may or may not have happened."""

    def __init__(self, url: str, cause: object) -> None:
        fix = "Check the network, and run the command again."
        super().__init__(error("Cannot reach the state store", f"{url}: {cause}", fix))


class StateBucket(Protocol):
    """A versioned object store. No method retries, since only the caller can tell what a repeated write means."""

    def get(self, key: str) -> StoredObject: ...

    def put(self, key: str, content: bytes, version: str | None) -> str:
        """Writes the object and returns its new version. Raises VersionMismatch if `version` is given and differs."""

    def delete(self, key: str, version: str | None) -> None:
        """Deletes the object. Raises VersionMismatch as `put` does."""

    def age(self, key: str) -> float:
        """Returns the object's age in seconds by the service's clock, rounded down. 0 if there is no object."""

    def keys(self, prefix: str, *, deep: bool) -> list[str]:
        """Lists the keys under the prefix. Unless `deep`, each ends at the first slash after the prefix."""

    def pulumi_url(self, prefix: str) -> str: ...


def unexpected_reply(url: str) -> StoreUnavailable:
    return StoreUnavailable(url, "The reply is not one that this service gives. A proxy may have answered instead.")


def no_such_bucket(url: str) -> MusterError:
    fix = "Check the address. muster does not make this bucket: make it, and run `muster state init`."
    return failure("No such state bucket", f"{url} does not exist.", fix)


def refused(url: str, cause: object, status: int | None = None) -> MusterError:
    if status == 403:
        fix = "Check who is signed in. docs/guides/state.md lists the rights that plan and apply need."
        return failure("State store denied access", f"{url}: {cause}", fix)
    return failure("State store refused", f"{url}: {cause}", "Fix the cause, and run the command again.")
