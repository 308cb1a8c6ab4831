"""Reads the file that `--env-file` names."""

import io
import math
import os
from collections import ChainMap
from collections.abc import Collection
from pathlib import Path

from muster.schemas.credentials import credential_names
from muster.schemas.diagnostics import Diagnostic, MusterError, error, raise_errors
from muster.schemas.spec import ClusterSpec
from muster.schemas.task.variables import PASSPHRASES, VARIABLE_NAME
from muster.schemas.yaml_reader import MAX_BYTES, read_limited

MAX_LINES = 5000


def read_env_file(file: str, spec: ClusterSpec) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the envs, and the values of the spec's secrets. muster's own secrets are in neither."""
    wanted = {*spec.secrets, *spec.store_secrets}
    secrets = {*wanted, *PASSPHRASES, *(("GIT_TOKEN", "GIT_SSH_KEY_PATH") if spec.checkout else ())}
    values = _values(file, secrets)
    envs = {name: value for name, value in values.items() if name not in secrets}
    return envs, {name: value for name, value in values.items() if name in wanted}


def _values(file: str, secrets: Collection[str]) -> dict[str, str]:
    """Parses the file, and fills `${NAME}` from the lines above or the environment. No error repeats a value."""
    from dotenv.parser import parse_stream  # slow to import, and most applies read no such file
    from dotenv.variables import Variable, parse_variables

    values: dict[str, str] = {}
    known, size, problems = ChainMap(values, os.environ), 0, []
    for binding in parse_stream(io.StringIO(_text(file), newline=None)):
        name, written = binding.key, binding.original.string
        line = binding.original.line + written.removesuffix(written.lstrip()).count("\n")
        parts = list(parse_variables(binding.value or ""))
        leaked = next((part.name for part in parts if isinstance(part, Variable) and part.name in secrets), None)
        if binding.error or (name and (binding.value is None or not VARIABLE_NAME.fullmatch(name))):
            detail, fix = "This line does not set a variable.", "Write it like EPOCHS=3, and close any quotes."
            problems.append(Diagnostic("error", "Invalid env file", detail, fix, (), file, line, 1))
            continue
        if name and (name in secrets or not leaked):
            pieces = [part.resolve(known) for part in parts]
            if (size := size + sum(map(len, pieces))) > MAX_BYTES:
                detail, fix = "With its variables filled in, it is over 1 MiB.", "Move long values into files."
                raise MusterError(Diagnostic("error", "Invalid env file", detail, fix, (), file, line, 1))
            values[name] = "".join(pieces)
            filled = {p.name: piece for p, piece in zip(parts, pieces, strict=True) if isinstance(p, Variable)}
            leaked = _copied_credential(name, values[name], filled, values)
        if leaked and name not in secrets:
            detail, fix = f"{name} would hold {leaked}, and envs are shown in the plan.", f"List {name} in secrets."
            problems.append(Diagnostic("error", "Secret given as an env", detail, fix, (), file, line, 1))
    raise_errors(problems)
    return values


def _copied_credential(name: str, value: str, filled: dict[str, str], in_file: Collection[str]) -> str | None:
    """Returns a credential of the environment that this line copies into a variable that does not look like one."""
    copied = credential_names({other: text for other, text in filled.items() if other not in in_file})
    return min(copied) if copied and not credential_names({name: value}) else None


def _text(file: str) -> str:
    from charset_normalizer import from_bytes

    content = read_limited(Path(os.path.expanduser(file)), "env file", file)  # noqa: PTH111
    # With no threshold, text is never refused for looking random, as keys do.
    decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    text = str(decoded)
    if decoded is None or len(content) > MAX_BYTES or "\0" in text or len(text.splitlines()) > MAX_LINES:
        detail = f"It is not text of at most 1 MiB and {MAX_LINES:,} lines."
        raise MusterError(error("Invalid env file", detail, "Check the path, and save it as UTF-8.", file=file))
    return text
