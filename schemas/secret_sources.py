"""Records where each inferred secret came from, and tells the user what follows from that."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from muster.schemas.credentials import redacted
from muster.schemas.diagnostics import Diagnostic, listed, note
from muster.schemas.inferred_secrets import FROM_CALLER, FROM_FILE, FROM_SPEC
from muster.schemas.machine_settings import placeholders_in_settings
from muster.schemas.placeholders import PREFIX
from muster.schemas.spec import ClusterSpec, Overrides


def with_sources(spec: ClusterSpec, path: Path, overrides: Overrides, in_env_file: Collection[str]) -> ClusterSpec:
    """A saved plan, `start` and `recover` have no flags, and look for each value where the apply found it."""
    sources = dict(spec.inferred_secrets)
    for name in sources:
        if name in overrides.envs:
            sources[name] = FROM_CALLER
        elif name in in_env_file and overrides.env_file:
            sources[name] = _file_source(Path(os.path.expanduser(overrides.env_file)), path)  # noqa: PTH111
    return replace(spec, inferred_secrets=sources) if sources else spec


def _file_source(env_file: Path, spec_path: Path) -> str:
    if not env_file.is_file() or env_file.absolute().is_relative_to("/dev"):  # a pipe can be read only once
        return FROM_CALLER
    return FROM_FILE + os.path.relpath(env_file.resolve(), spec_path.resolve().parent)


def notes_on_secrets(spec: ClusterSpec) -> Iterator[Diagnostic]:
    names = [name for name in spec.inferred_secrets if not name.startswith(PREFIX)]
    if names:
        passed = [name for name in names if spec.inferred_secrets[name] != FROM_SPEC]
        detail = f"{listed(names)}: a credential is not shown or stored, and a new value reruns nothing."
        fix = f"Export {listed(passed)} to apply a saved plan or to recover elsewhere." if passed else ""
        yield note("Handled as a secret", detail, fix, at=("envs", names[0]))
    if len(names) < len(spec.inferred_secrets):
        detail = f"Plans and state hold ${{{PREFIX}...}} in its place. The nodes get the text as it was typed."
        yield note("A credential is typed into the spec", detail, "Move it to `secrets`, so that git does not keep it.")
    if placeholders_in_settings(spec):
        detail = f"Plans and state hold ${{{PREFIX}...}} in its place. The value is kept with the cluster's keys."
        fix = "Have the machine or the command read it from elsewhere, so that git does not keep it."
        yield note("A credential is typed into user data, metadata or a proxy command", detail, fix)


def without_values(diagnostic: Diagnostic, values: Mapping[str, str]) -> Diagnostic:
    """For one that may quote the spec."""

    def hidden(text: str) -> str:
        for value in values.values():
            text = text.replace(value, "***") if len(value) >= 8 and not value.isalpha() else text
        return redacted(text)

    return replace(diagnostic, detail=hidden(diagnostic.detail), fix=hidden(diagnostic.fix))
