"""Keeps the specs that hold secrets out of the store's copy of the synced files."""

from pathlib import Path

from muster.engine.files.file_tree import FOLDER, Entry, is_in_git
from muster.schemas.diagnostics import MusterError
from muster.schemas.loader import credentials_in, secrets_in


def without_secret_specs(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Drops the specs that hold secrets. A spec is in no fingerprint, so a node rebuilt without it is complete."""
    return {path: entry for path, entry in entries.items() if not (_is_spec(path, entry) and _holds_a_secret(entry))}


def _is_spec(path: str, entry: Entry) -> bool:
    return not entry.counts and entry.hash != FOLDER and not is_in_git(path)


def _holds_a_secret(entry: Entry) -> bool:
    try:
        return bool(credentials_in(Path(entry.source)) or secrets_in(Path(entry.source)))
    except MusterError:  # it cannot be read, so it may
        return True
