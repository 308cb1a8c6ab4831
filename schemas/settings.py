"""Reads muster.toml, which a team shares, and the MUSTER_* variables that override it."""

import os
import re
from pathlib import Path

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from muster.schemas import shared_keys, validation
from muster.schemas.diagnostics import Diagnostic, FieldPath, MusterError, collecting, error, raise_errors
from muster.schemas.document import Document
from muster.schemas.object_stores import read_stores
from muster.schemas.pod_settings import read_pod_settings
from muster.schemas.slurm_settings import read_slurm_settings
from muster.schemas.spec import Network, ObjectStore, PodSettings, SlurmSettings
from muster.schemas.yaml_reader import MAX_DEPTH

FILE_NAME = "muster.toml"
MAX_BYTES = 1 << 18
_DEEP_KEY = re.compile(rf"(?:\.[^.,=\n]++){{{MAX_DEPTH}}}")
_PASTED_CHARACTERS = {"\xa0": "no-break space", **dict.fromkeys("\u2018\u2019\u201c\u201d", "curly quote")}


class Settings(Struct, frozen=True):
    state: str | None = None
    cloud: str | None = None
    network: Network = Network()
    ssh_keys: tuple[str, ...] = ()
    max_hourly_cost: float | None = None
    kubernetes: PodSettings = PodSettings()
    slurm: SlurmSettings = SlurmSettings()
    stores: dict[str, ObjectStore] = {}


def find_settings(folder: Path) -> Settings:
    """Reads the nearest muster.toml in or above `folder`."""
    folder = folder.resolve()
    path = next((file for above in (folder, *folder.parents) if (file := above / FILE_NAME).is_file()), None)
    settings = _read(path) if path else Settings()
    cloud = os.environ.get("MUSTER_CLOUD")
    state = os.environ.get("MUSTER_STATE") or settings.state
    return replace(settings, state=state, cloud=shared_keys.cloud_name(cloud) if cloud else settings.cloud)


def _read(path: Path) -> Settings:
    import tomllib

    file, text = os.path.relpath(path), ""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"It may be {MAX_BYTES >> 10} KiB at most")
        text = path.read_text("utf-8-sig")
        if _DEEP_KEY.search(text):  # tomllib's memory use is quadratic in a key's depth
            raise RecursionError
        document = Document(file, to_builtins(tomllib.loads(text)))  # which turns dates and times into text
        _locate_keys(document, (), document.data, text.splitlines(), start=0)
    except (OSError, ValueError, RecursionError) as problem:
        raise MusterError(_unreadable(file, text, problem)) from None
    root, problems = validation.check(document, "settings.schema.json")
    settings = Settings(
        state=_store_address(root["state"].text, path.parent) if root["state"] else None,
        cloud=root["cloud"].text.lower() or None,
        network=shared_keys.read_network(root["network"], problems),
        ssh_keys=shared_keys.read_ssh_keys(root["ssh_keys"]),
        max_hourly_cost=float(root["max_hourly_cost"].text) if root["max_hourly_cost"] else None,
        kubernetes=read_pod_settings(root["kubernetes"], PodSettings(), problems),
        slurm=read_slurm_settings(root["slurm"], SlurmSettings(), problems),
        stores=read_stores(root["stores"], {}, problems),
    )
    if settings.cloud:
        with collecting(problems):
            settings = replace(settings, cloud=shared_keys.cloud_name(settings.cloud, ("cloud",)))
    # Nothing shows this file's warnings, so a key that is not read is a mistake.
    raise_errors(document.locate(replace(problem, severity="error")) for problem in problems)
    return settings


def _unreadable(file: str, text: str, problem: Exception) -> Diagnostic:
    detail = f"It may nest {MAX_DEPTH} deep." if isinstance(problem, RecursionError) else f"{problem}."
    fix, line = 'Save it as UTF-8, with lines like cloud = "local".', 1
    if place := re.search(r"at line (\d+), column (\d+)", str(problem)):
        line, column = int(place[1]), int(place[2])
        if pasted := _PASTED_CHARACTERS.get(text.split("\n")[line - 1][column - 1 : column]):
            detail, fix = f"There is a {pasted} in column {column}.", "Retype it."
    return Document(file, positions={(): (line, 1)}).locate(error("Invalid muster.toml", detail, fix))


def _store_address(text: str, folder: Path) -> str:
    return text if "://" in text else os.path.relpath(folder / os.path.expanduser(text))  # noqa: PTH111


def _locate_keys(document: Document, path: FieldPath, value: object, lines: list[str], start: int) -> None:
    """Finds each key's line by searching from its table's line, since tomllib keeps no positions."""
    if len(path) > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        for key, inner in value.items():
            line = _line_of(key, lines, start) if len(document.positions) < 2 * validation.MAX_ERRORS else start
            document.positions[(*path, key)] = (line + 1, 1)
            _locate_keys(document, (*path, key), inner, lines, line)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            _locate_keys(document, (*path, index), inner, lines, start)
    else:
        document.spellings[path] = str(value)


def _line_of(key: str, lines: list[str], start: int) -> int:
    written = re.compile(rf"^[^#]*(?<![\w-]){re.escape(key[:100])}[\"']?\s*[=.\]]")
    return next((n for n in range(start, len(lines)) if key in lines[n] and written.match(lines[n])), start)


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")
