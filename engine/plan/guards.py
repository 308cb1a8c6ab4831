"""Rules that keep a team's store and its bill safe, whatever a spec says."""

import os
from collections.abc import Iterator
from pathlib import Path

from muster.engine.plan.model import ClusterPlan, Plan
from muster.engine.plan.origins import project_root
from muster.engine.state.model import hourly_cost
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, error, listed
from muster.schemas.spec import ClusterSpec
from muster.stacks.cloud import Cloud


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def spec_problems(spec: ClusterSpec, path: Path, cloud: Cloud, store: Store, is_named: bool) -> Iterator[Diagnostic]:
    if any(f"{bucket.store}://{bucket.name}" == store.bucket for bucket in spec.buckets):
        detail = f"{store.bucket} holds the state, which no node may reach."
        yield error("The store's bucket", detail, "Keep data in another bucket.", at=("file_mounts",))
    if not in_ci():
        return
    if cloud.is_billed and not is_named:
        detail = "In CI the default store goes with the runner, and leaves its machines billing."
        yield error("No store named", detail, "Set MUSTER_STATE, or `state` in muster.toml, to a bucket.")
    root = project_root(path).resolve()
    for mount in spec.mounts:
        if not Path(os.path.realpath(os.path.expanduser(mount.source))).is_relative_to(root):  # noqa: PTH111
            detail = f"In CI a spec may not read the runner's own files, and {mount.source} is outside the checkout."
            yield error("Path outside the checkout", detail, "Commit the file, or pass it as a secret.", at=mount.field)


def cost_problems(plan: Plan, cap: float | None) -> Iterator[Diagnostic]:
    """The cap is on the whole store. A plan that adds nothing passes, so that one can always come back under it."""
    if cap is None:
        return
    costs = {cluster.name: _dearest(cluster) for cluster in plan.clusters}
    growing = [
        cluster.name
        for cluster in plan.clusters
        if any(change.type == "node" and change.action not in ("delete", "stop") for change in cluster.changes)
        if (after := costs[cluster.name]) is None or after > (cluster.cost_before or 0)
    ]
    if not growing:
        return
    costs = {state.name: state.hourly_cost for state in Store(plan.state).states()} | costs
    if unknown := [name for name, cost in costs.items() if cost is None]:
        detail = f"{listed(unknown)} has no known price, so muster cannot keep to ${cap:,.2f} an hour."
        yield error("Cost unknown", detail, "Run `muster catalog update`.")
    elif (total := sum(cost or 0 for cost in costs.values())) > cap:
        shares = listed(f"{name} ${cost:,.2f}" for name, cost in sorted(costs.items(), key=lambda c: -(c[1] or 0)))
        detail = f"The store's clusters could cost ${total:,.2f} an hour, and the cap is ${cap:,.2f}: {shares}."
        yield error("Over the cost cap", detail, "Ask for less, stop another cluster, or raise max_hourly_cost.")


def _dearest(cluster: ClusterPlan) -> float | None:
    if len(cluster.placements) == 1:
        return cluster.cost_after
    costs = [hourly_cost(cluster.machines_at(placement)) for placement in cluster.placements]
    return None if None in costs else max(cost or 0 for cost in costs)
