"""How to go about an apply. Nothing here changes what is applied."""

from dataclasses import dataclass

from muster.engine.nodes.logins import Logins
from muster.engine.state.store import Store


@dataclass(frozen=True)
class Options:
    detach: bool = False
    retry_until_up: bool = False
    abandon_uploads: bool = False
    lock_timeout: float = 0.0
    allow_overwrite: bool = False
    keep_unreachable: bool = False
    logins: Logins | None = None  # those that planning has opened
    store: Store | None = None  # the one that planning has read

    def store_at(self, address: str | None) -> Store:
        return self.store.at(address) if self.store else Store(address)
