"""The commands, and the one place where errors become exit statuses."""

import importlib
import io
import os
import sys

import click

from muster.engine.cli import common
from muster.engine.views import reporting, reports
from muster.schemas.diagnostics import Diagnostic, MusterError, error

_COMMANDS_BY_MODULE = {
    "planning": ("validate", "plan", "show"),
    "applying": ("apply", "destroy", "stop", "start"),
    "working": ("status", "logs", "exec", "cancel"),
    "openssh": ("ssh", "ssh-config", "cp"),
    "watching": ("drift", "recover"),
    "prices": ("offers", "catalog"),
    "state": ("state",),
    "maintenance": ("force-unlock", "doctor"),
}


class _LoadedOnDemand(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for names in _COMMANDS_BY_MODULE.values() for name in names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """An unknown name loads them all, so that click can suggest one."""
        homes = [module for module, names in _COMMANDS_BY_MODULE.items() if cmd_name in names]
        for module in homes or _COMMANDS_BY_MODULE:
            for found in vars(importlib.import_module(f"{__package__}.{module}")).values():
                if isinstance(found, click.Command) and found.name in _COMMANDS_BY_MODULE[module]:
                    self.add_command(found)
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_LoadedOnDemand,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="muster-cluster", prog_name="muster")
@common.where
def muster() -> None:
    """Plan and apply for ML clusters."""


def run() -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return muster.main(prog_name="muster", standalone_mode=False) or 0
    except click.ClickException as misuse:
        misuse.show()
    except click.Abort as abort:
        _fail(error("Interrupted"), *getattr(abort.__cause__, "notes", ()))
    except MusterError as problem:
        _fail(*problem.diagnostics)
    except OSError as problem:
        file = os.fsdecode(problem.filename) if problem.filename else None
        _fail(
            error(
                "System error",
                f"{problem.strerror or problem}.",
                "Check the path and its rights." * bool(file),
                file=file,
            )
        )
    return 1  # 2 means "changes", so wrong usage may not use it


def _fail(*diagnostics: Diagnostic) -> None:
    common.say(diagnostics)
    if common.chosen.get("format", "text") != "text":
        common.show(reports.Report(diagnostics=reporting.messages(diagnostics)), lambda report: ())
