"""What a cloud's object storage must do to hold state, and the errors that all of them share.

None of these is a CloudError: trouble with the store is no reason to try another zone, or to purge a cluster.
"""

from typing import NamedTuple, Protocol

from muster.schemas.diagnostics import MusterError, error, failure

ABSENT = "absent"
"""The version of an object that does not exist."""


class Found(NamedTuple):
    content: bytes | None
    version: str


class WrongVersion(Exception):
    """A conditional write was refused."""


class Unanswered(MusterError):
    """Worth another try. A write may or may not have happened."""

    def __init__(self, url: str, cause: object) -> None:
        fix = "Check the network, and run the command again."
        super().__init__(error("Cannot reach the state store", f"{url}: {cause}", fix))


class StateBucket(Protocol):
    """Each method makes one try, since only the caller can tell what a repeated write means."""

    def get(self, key: str) -> Found: ...

    def put(self, key: str, content: bytes, version: str | None) -> str:
        """Returns the new version. Raises WrongVersion unless the object has `version`, or that is None."""

    def delete(self, key: str, version: str | None) -> None:
        """Raises WrongVersion as `put` does."""

    def age(self, key: str) -> float:
        """Seconds since the object was written, by the service's clock and never too many. 0 if there is none."""

    def keys(self, prefix: str, *, deep: bool) -> list[str]:
        """Unless `deep`, each ends at the first slash after the prefix."""

    def pulumi_url(self, prefix: str) -> str: ...


def not_the_service(url: str) -> Unanswered:
    return Unanswered(url, "The reply is not one that this service gives. A proxy may have answered instead.")


def no_such_bucket(url: str) -> MusterError:
    fix = "Check the address. muster does not make this bucket: make it, and run `muster state init`."
    return failure("No such state bucket", f"{url} does not exist.", fix)


def denied(url: str, cause: str) -> MusterError:
    fix = "Check who is signed in. docs/guides/state.md lists the rights that plan and apply need."
    return failure("State store denied access", f"{url}: {cause}", fix)


def refused(url: str, cause: object) -> MusterError:
    return failure("State store refused", f"{url}: {cause}", "Mend the cause, and run the command again.")
