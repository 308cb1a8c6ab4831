"""Which cloud a spec goes to."""

import contextlib
import math
from collections.abc import Callable

from msgspec import Struct

from muster.engine.state.model import ClusterState
from muster.schemas.diagnostics import Diagnostic, MusterError, error, failure, note, raise_errors, warning
from muster.schemas.loader import SpecFile
from muster.schemas.spec import ClusterSpec
from muster.stacks import registry
from muster.stacks.errors import NotThisCloud
from muster.stacks.provider import Catalog


class Chosen(Struct, frozen=True):
    cloud: Catalog
    others: tuple[str, ...] = ()  # those that would also do
    diagnostics: tuple[Diagnostic, ...] = ()


def named_cloud(file: SpecFile) -> str | None:
    named = [choice.cloud for choice in file.spec.choices if choice.cloud]
    return next((name for name in named if name in registry.cloud_names()), named[0] if named else None)


def lacking_clouds(file: SpecFile) -> list[Diagnostic]:
    """An error if the spec can go nowhere else."""
    named, known = dict.fromkeys(choice.cloud for choice in file.spec.choices), registry.cloud_names()
    if not (lacking := [name for name in named if name and name not in known]):
        return []
    at = ("resources", "infra" if ("resources", "infra") in file.document.positions else "cloud")
    if len(lacking) < len(named):
        return [warning("An alternative is passed over", f"muster has no {' or '.join(lacking)} cloud.", at=at)]
    detail = f"This file is for {' or '.join(lacking)}, which muster lacks. It has: {', '.join(known)}."
    fix = "Run it elsewhere with --cloud, such as --cloud aws, or rehearse it with --cloud local."
    return [error("Cloud not available", detail, fix, at=at)]


def choose_cloud(file: SpecFile, state: ClusterState | None, open_catalog: Callable[[str], Catalog]) -> Chosen:
    named = [choice.cloud for choice in file.spec.choices]
    if state and not {None, state.cloud} & {*named}:
        detail = f"{state.name} is on {state.cloud}, and a cluster never moves to {named_cloud(file)} by itself."
        fix = f"Pass --cloud {state.cloud}, destroy it first, or give the new one another name with -c."
        raise failure("Cluster is on another cloud", detail, fix, at=("resources", "cloud"))
    if state:
        return Chosen(open_catalog(state.cloud))
    raise_errors(lacking_clouds(file))
    defaults = [file.settings.cloud] if file.settings.cloud else registry.priced_names()
    allowed = dict.fromkeys(name for cloud in named for name in ([cloud] if cloud else defaults))
    priced = [name for name in allowed if name in registry.priced_names()]
    first = next((name for name in allowed if name in registry.cloud_names()), next(iter(allowed)))
    if len(priced) < 2 or first not in priced:
        return Chosen(open_catalog(first))
    best, *others = sorted(
        _able(file.spec, [*map(open_catalog, priced)]), key=lambda cloud: _standing(file.spec, cloud)
    )
    if not others:
        return Chosen(best)
    is_by_price = _standing(file.spec, best)[:2] == _standing(file.spec, others[0])[:2]
    reason = "is cheaper" if is_by_price else "comes first"
    detail = f"{best.title} {reason} for this, and {' and '.join(cloud.title for cloud in others)} would also do."
    names = tuple(cloud.name for cloud in others)
    return Chosen(best, names, (note("Cloud chosen", detail, how_to_choose(names), at=("resources",)),))


def how_to_choose(others: tuple[str, ...]) -> str:
    name = others[0]
    return f'To use {name}, pass --cloud {name}, set MUSTER_CLOUD={name}, or put cloud = "{name}" in muster.toml.'


def _able(spec: ClusterSpec, clouds: list[Catalog]) -> list[Catalog]:
    """Never empty. If none can take the spec, those that it is plainly not meant for keep quiet."""
    able, refusals = [], []
    for cloud in clouds:
        try:
            raise_errors(cloud.propose(spec.on_cloud(cloud.name, cloud.store), None, None).diagnostics)
            able.append(cloud)
        except MusterError as refusal:
            refusals.append(refusal)
    if not able:
        telling = [refusal for refusal in refusals if not isinstance(refusal, NotThisCloud)] or refusals
        raise MusterError(*dict.fromkeys(found for refusal in telling for found in refusal.diagnostics))
    return able


def _standing(spec: ClusterSpec, cloud: Catalog) -> tuple[int, int, float]:
    """A bucket's own cloud comes before a cheaper one: the bucket may be private, and traffic costs."""
    head = spec.groups[0]
    abroad = sum(bucket.is_public for bucket in spec.in_store(cloud.store).buckets)
    found = [(len(head.choices), abroad, math.inf)]
    for place, choice in enumerate(head.choices):
        with contextlib.suppress(NotThisCloud):
            offers = cloud.offers(choice) if choice.cloud in (None, cloud.name) else []
            found += [(place * head.ordered, abroad, offer.ceiling) for offer in offers[:1]]
    return min(found)
