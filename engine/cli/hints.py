"""Gives muster's words for the commands of `sky` and `ray`."""

import re
from collections.abc import Sequence

from muster.schemas.diagnostics import Diagnostic, note

_APPLY = "`muster apply FILE` makes the cluster and runs its job; with --down, the machines go when the job ends."
_DESTROY = "`muster destroy NAME` deletes a cluster."
_QUEUE = "`muster jobs NAME` lists a cluster's jobs, waiting ones too."
_SUBMIT = "`muster submit NAME [TASK.yaml] [--gpus N] [-- COMMAND]` runs a further job on a cluster."
_UPLOAD = "`muster sync FILE` sends the spec's files, and `muster cp PATH NAME:PATH` any other."
_DOWNLOAD = "`muster cp NAME:PATH PATH` copies from a node, and `muster fetch NAME` gets a job's artifacts."
_OFFERS = "`muster offers --gpus NAME` lists machines and their prices."
_LOGS = "`muster logs NAME --job N` prints one job's logs."
_CANCEL = "`muster cancel NAME --job N` ends one job."
_NO_SERVER = "muster has no server. A team shares a store: see `muster state init`."

_BY_COMMAND = {
    "launch": _APPLY,
    "up": _APPLY,
    "create-or-update": _APPLY,
    "down": _DESTROY,
    "teardown": _DESTROY,
    "queue": _QUEUE,
    "job": f"{_SUBMIT} {_QUEUE}",
    "attach": "`muster ssh NAME` logs in to the head.",
    "rsync-up": _UPLOAD,
    "rsync-down": _DOWNLOAD,
    "cost-report": "`muster cost` shows what has been spent.",
    "show-gpus": _OFFERS,
    "gpus": _OFFERS,
    "autostop": "Set `resources.autostop` in the spec, and run `muster apply FILE`.",
    "check": "`muster doctor` checks tools and credentials.",
    "dashboard": "`muster status --watch` is a live table, and `muster forward NAME 8265` leads to Ray's dashboard.",
    "monitor": "`muster status --watch` is a live table of nodes and jobs.",
    "get-head-ip": "`muster status NAME` shows the nodes' addresses.",
    "get-worker-ips": "`muster status NAME` shows the nodes' addresses.",
    "serve": "`muster apply FILE` runs a spec that has a `service`.",
    "storage": "Name a bucket in the spec's `file_mounts`, and run `muster apply FILE`.",
    "volumes": "Keep the volume's file beside a spec that names it in `volumes`, and run `muster apply FILE`.",
    "api": _NO_SERVER,
}
_BY_JOBS_COMMAND = {
    "launch": "`muster apply FILE --down` runs a job on machines of its own; `muster recover` restarts a spot job.",
    "queue": _QUEUE,
    "logs": _LOGS,
    "cancel": _CANCEL,
}


def for_unknown_command(word: str) -> str | None:
    return _BY_COMMAND.get(word.replace("_", "-"))


def for_failure(words: Sequence[str], *, is_misuse: bool) -> list[Diagnostic]:
    """Returns a note if a command that has failed was written in the way of `sky` or `ray`."""
    found = _advice(words[0], words[1:], is_misuse) if words else None
    return [note("In muster's words", found)] if found else []


def _advice(command: str, words: Sequence[str], is_misuse: bool) -> str | None:
    own = words[: words.index("--")] if "--" in words else words
    first, second = [*own, "", ""][:2]
    if command == "jobs":
        return _BY_JOBS_COMMAND.get(first)
    if command in ("logs", "cancel") and is_misuse:
        plain = [
            word for before, word in zip(["", *own], own, strict=False) if before not in ("--job", "--tail", "--rank")
        ]
        number = next((word for word in plain[1:] if word.isdecimal()), None)
        name = "NAME" if first.startswith("-") else first
        return f"A job's number is a flag: `muster {command} {name} --job {number}`." if number else None
    if command == "exec" and re.fullmatch(r"\S+\.ya?ml", second):
        return f"`muster submit {first} {second}` runs a task file on a cluster."
    if command == "exec" and is_misuse and {"--gpus", "--env", "-d", "--detach-run", "--num-nodes"} & {*own}:
        return _SUBMIT
    return None
