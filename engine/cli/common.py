"""Options and output that several commands share."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from muster.engine.plan import default_store
from muster.engine.state import projects
from muster.engine.state.store import Store
from muster.engine.views import reporting, reports, text
from muster.engine.views.inert import for_log
from muster.schemas import units
from muster.schemas.credentials import redacted
from muster.schemas.diagnostics import Diagnostic, failure
from muster.schemas.settings import find_settings

if TYPE_CHECKING:
    from muster.engine.views.progress import PlainProgress

Command = TypeVar("Command", bound=Callable[..., Any])
R = TypeVar("R", bound=reports.Report)

chosen: dict[str, str] = {}
"""The values of --state and --format. They may come before or after the command, and errors need the format too."""


def _choose(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value and option.name:
        chosen[option.name] = value


def _change_folder(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        os.chdir(value)


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def where(command: Command) -> Command:
    return options(
        click.option(
            "-C",
            "folder",
            type=click.Path(exists=True, file_okay=False),
            is_eager=True,
            expose_value=False,
            callback=_change_folder,
            help="Work as if started in this folder.",
        ),
        click.option("--state", metavar="STORE", expose_value=False, callback=_choose, help="A folder or a bucket."),
    )(command)


def _format(*kinds: str) -> Any:
    choice = click.Choice(["text", "json", *kinds])
    return click.option("--format", type=choice, expose_value=False, callback=_choose, help="Default: text.")


def _parse_duration(context: click.Context, option: click.Parameter, given: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}|([0-9]{1,9}[smh])+", given.lower()):
        raise click.BadParameter("write a duration like 90s or 10m.")
    return units.seconds(given)


def _parse_dollars(context: click.Context, option: click.Parameter, given: str | None) -> float | None:
    if given and not re.fullmatch(r"\$?[0-9]{1,9}(\.[0-9]+)?", given):
        raise click.BadParameter("write dollars like 120 or 99.50.")
    return float(given.lstrip("$")) if given else None


formats, formats_for_review = _format(), _format("markdown")
lock_timeout = click.option(
    "--lock-timeout", metavar="DURATION", default="0", callback=_parse_duration, help="Wait this long for a lock."
)
cost_cap = click.option(
    "--max-hourly-cost",
    metavar="DOLLARS",
    envvar="MUSTER_MAX_HOURLY_COST",
    callback=_parse_dollars,
    help="The most that the store's clusters may cost together.",
)


def cap_of(given: float | None) -> float | None:
    """For a command that reads no spec."""
    return find_settings(Path()).max_hourly_cost if given is None else given


def as_error(diagnostic: Diagnostic) -> Diagnostic:
    return msgspec.structs.replace(diagnostic, severity="error")


def _parse_envs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    envs = {}
    for item in given:
        name, equals, value = item.partition("=")
        if not equals and name not in os.environ:
            if not name.isidentifier() or redacted(name) != name:  # then it may be a mistyped credential
                raise failure("Invalid --env", "One of them is neither NAME nor NAME=VALUE.", "Write it like EPOCHS=3.")
            raise failure("Env has no value", f"{name} is not set here.", f"Export it, or pass --env {name}=VALUE.")
        envs[name] = value if equals else os.environ[name]
    return envs


def _parse_workers(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    if not all(re.fullmatch(r".+=[0-9]{1,9}", item) for item in given):
        raise click.BadParameter("write a node type and a count, like gpu_worker=4.")
    return {group: int(count) for group, _, count in (item.rpartition("=") for item in given)}


def overrides(command: Command) -> Command:
    """These are the keyword arguments of `muster.load`."""
    return options(
        click.option("-c", "--cluster", "name", metavar="NAME", help="The cluster's name, instead of the spec's."),
        click.option("--cloud", metavar="CLOUD", help="The cloud. `local` rehearses a spec on this machine."),
        click.option("--gpus", metavar="NAME[:COUNT]", help="Accelerators for each node."),
        click.option("--num-nodes", type=int, help="How many nodes."),
        click.option("--env", "envs", metavar="K[=V]", multiple=True, callback=_parse_envs, help="Set a variable."),
        click.option("--env-file", metavar="FILE", help="Set the variables of a dotenv file. --env beats it."),
        click.option(
            "--workers", metavar="GROUP=N", multiple=True, callback=_parse_workers, help="A Ray node type's count."
        ),
    )(command)


def store_address(near: Sequence[str] = ()) -> str | None:
    """Flags beat MUSTER_STATE, which beats the muster.toml of the first spec, or else of this folder.

    None stands for the default store of this folder's project.
    """
    path = next((Path(item) for item in near if Path(item).exists()), Path())
    if named := chosen.get("state") or find_settings(path if path.is_dir() else path.parent).state:
        return named
    default = default_store.default_address([path])
    return default if default and projects.is_store(Path(default)) else None


def open_store() -> Store:
    return Store(store_address())


def wants_json() -> bool:
    return chosen.get("format") == "json"


def echo_json(report: object) -> None:
    click.echo(for_log(reports.to_json(report)))


def echo_lines(lines: Iterable[str], *, err: bool = False) -> None:
    if joined := "\n".join(lines):
        click.echo(joined, err=err)


def show(report: R, lines: Callable[[R], Iterable[str]]) -> None:
    """Prints a command's result."""
    if wants_json():
        echo_json(report)
    elif chosen.get("format") == "markdown":
        from muster.engine.views.markdown import markdown_of

        click.echo(markdown_of(report))
    else:
        echo_lines(text.message_lines(report.diagnostics), err=True)
        echo_lines(lines(report))


def say(diagnostics: Iterable[Diagnostic]) -> None:
    echo_lines(text.message_lines(reporting.messages(diagnostics)), err=True)


def progress_view(clusters: int) -> "PlainProgress":
    from muster.engine.views.progress import PlainProgress

    view = PlainProgress
    if sys.stderr.isatty() and not os.environ.get("CI") and os.environ.get("TERM") != "dumb":
        from muster.engine.views.live import LiveProgress

        view = LiveProgress
    return view(several_clusters=clusters > 1, output_to_stderr=wants_json())
