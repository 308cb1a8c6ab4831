"""The state commands."""

import os
from pathlib import Path

import click

from muster.engine.cli import common
from muster.engine.state import documents
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store, key_of
from muster.engine.views import reporting, reports, text
from muster.schemas.diagnostics import failure

TARGET_PASSPHRASE = "MUSTER_TARGET_PASSPHRASE"

_force = click.option("--force", is_flag=True, help="Go ahead even if muster would forget what exists.")


@click.group()
@common.where
def state() -> None:
    """Make a store, and look at, repair or move stored state. Nothing here asks a cloud or a node."""


def _report(store: Store, states: list[ClusterState]) -> reports.StatusReport:
    holders = [store.lock(stored.name).holder() for stored in states]
    clusters = [
        reporting.cluster_status(s, str(holder) if holder and not holder.is_dead else None)
        for s, holder in zip(states, holders, strict=True)
    ]
    return reports.StatusReport(clusters=clusters, diagnostics=[])


@state.command("list")
@common.options(common.where, common.formats)
def list_clusters() -> None:
    """List the clusters in the store."""
    store = common.open_store()
    common.show(_report(store, store.states()), text.state_lines)


@state.command("show")
@click.argument("name")
@common.options(common.where, common.formats)
def show_cluster(name: str) -> None:
    """Show one cluster as it is stored."""
    store = common.open_store()
    common.show(_report(store, [store.require(name)]), lambda r: [*text.state_lines(r), "", *text.status_lines(r)])


@state.command()
@click.argument("name")
@common.where
def pull(name: str) -> None:
    """Print one cluster's state document."""
    click.echo(documents.encode(common.open_store().require(name)), nl=False)


@state.command()
@common.where
def init() -> None:
    """Make a bucket, or a prefix in one, a store. MUSTER_PASSPHRASE must be set, and becomes its passphrase."""
    store = common.open_store()
    click.echo(f"{store.location} is {'now' if store.initialise() else 'already'} a state store.")


@state.command()
@click.argument("name")
@common.options(common.where, common.formats)
def history(name: str) -> None:
    """List the documents that a cluster has had, even if it is destroyed."""
    from muster.engine.state import repair
    from muster.engine.views.history import history_lines, history_report

    store = common.open_store()
    current = repair.unless_damaged(store, name, store.blobs.read(key_of(name, "state.json")))
    common.show(history_report(name, repair.history(store, name), current), history_lines)


@state.command()
@click.argument("name")
@click.argument("which", metavar="SERIAL|ENTRY")
@common.options(_force, common.lock_timeout, common.where)
def restore(name: str, which: str, force: bool, lock_timeout: float) -> None:
    """Make a document from a cluster's history current, under a new serial. No machine is changed."""
    from muster.engine.state import repair

    _say_stored(repair.restore(common.open_store(), name, which, force=force, lock_timeout=lock_timeout))


@state.command()
@click.argument("what", metavar="FILE|NAME")
@click.option("--to", "target", metavar="STORE", help="Move the cluster NAME, whole, to this store.")
@common.options(_force, common.lock_timeout, common.where)
def push(what: str, target: str | None, force: bool, lock_timeout: float) -> None:
    """Make the document in FILE current, or move the cluster NAME to another store.

    If the other store has another passphrase, put that in MUSTER_TARGET_PASSPHRASE.
    """
    from muster.engine.state import moving, repair

    store = common.open_store()
    if target is None:
        _say_stored(repair.push(store, Path(what), force=force, lock_timeout=lock_timeout))
        return
    if force or not target:
        raise click.UsageError("--to needs a store, and takes no --force: a move never overwrites a cluster.")
    other = Store(target, TARGET_PASSPHRASE) if os.environ.get(TARGET_PASSPHRASE) else Store(target)
    moving.move(what, store, other, lock_timeout=lock_timeout)
    click.echo(f"{what} is now in {other.location}. Name that store in --state, MUSTER_STATE or muster.toml.")


@state.command()
@click.argument("name")
@common.options(_force, common.where)
def forget(name: str, force: bool) -> None:
    """Take a cluster out of its store, and change no machine. Its keys are kept, for a later destroy.

    In the store where they are kept, --force drops them for good.
    """
    from muster.engine.apply import purge
    from muster.engine.state import set_aside
    from muster.engine.state.transaction import Transaction

    store = common.open_store()
    if force and set_aside.holds(store, store.require(name)):
        with Transaction(store, name, "forget") as transaction:
            purge.forget_cluster(transaction)
        click.echo(f"{name} is forgotten for good.")
        return
    cause = failure("Not destroyed", "The cloud was not asked.")
    common.say([purge.forget(store, store.require(name).name, cause)])


def _say_stored(stored: ClusterState) -> None:
    click.echo(
        f"{stored.name} is now at serial {stored.serial}. `muster drift {stored.name}` checks it against the cloud."
    )
