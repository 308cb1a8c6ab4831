"""The clusters that this user has applied from this machine, in any store. Each has a private folder."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import msgspec
import platformdirs

from muster.engine.state.private_files import write_private

_RECORD = "record.json"


class KnownCluster(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    lineage: str
    store: str  # the address that last wrote it
    prefix: str  # of its keys in a store
    project: str = ""  # the folder that it was first applied in
    earlier_stores: tuple[str, ...] = ()  # that it was moved or copied from
    purged: bool = False

    @property
    def folder(self) -> Path:
        return _folder(self.prefix, self.lineage)

    @property
    def safe_copy(self) -> Path:
        """A store that holds this cluster alone. One that is kept in a bucket has none."""
        return self.folder / "store"


def home() -> Path:
    return Path(os.path.realpath(platformdirs.user_state_path("muster") / "clusters"))


def everything() -> list[KnownCluster]:
    with contextlib.suppress(OSError):
        return [known for folder in sorted(home().iterdir()) if (known := _read(folder))]
    return []


def find(prefix: str, lineage: str) -> KnownCluster | None:
    return _read(_folder(prefix, lineage))


def add(known: KnownCluster) -> None:
    if _read(known.folder) != known:
        make_folder(known)
        write_private(known.folder / _RECORD, msgspec.json.encode(known))


def make_folder(known: KnownCluster) -> None:
    for folder in (home(), known.folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def remove(known: KnownCluster) -> None:
    """Deletes the cluster's folder. The record goes first, so that half a copy is never taken for a cluster."""
    with contextlib.suppress(OSError):
        (known.folder / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(known.folder)


def _folder(prefix: str, lineage: str) -> Path:
    return home() / re.sub(r"[^A-Za-z0-9._-]", "_", f"{Path(prefix).name}-{lineage}")


def _read(folder: Path) -> KnownCluster | None:
    try:
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=KnownCluster)
    except (OSError, msgspec.DecodeError):
        return None
