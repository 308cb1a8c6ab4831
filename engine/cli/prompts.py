"""The questions that apply asks on a terminal."""

import sys

import click

from muster.engine.cli import common
from muster.engine.plan.model import Plan
from muster.schemas.diagnostics import MusterError, failure


def require_approval(plan: Plan) -> None:
    if not plan.changes:
        return
    if not _has_terminal():
        raise failure("Approval needed", "There is no terminal to ask on.", "Pass -y, or apply a saved plan.")
    if not click.confirm("Go ahead?", err=True):
        raise failure("Not approved", "Nothing was changed.")


def agrees_to_overwrite(problem: MusterError) -> bool:
    """Asks, if all that stopped an apply is files that have changed on its nodes."""
    from muster.engine.nodes.overwrites import is_conflict

    if not (is_conflict(problem) and _has_terminal()):
        return False
    common.say(found for found in problem.diagnostics if found.severity == "error")
    if not click.confirm("Overwrite them, and keep a copy on the node?", err=True):
        raise failure("Not approved", "The nodes keep their files.")
    return True


def _has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
