"""The Pulumi provider of Kubernetes objects. The engine starts it as `pulumi-resource-musterkubernetes`."""

import asyncio
import functools
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pulumi.provider.experimental import provider as rpc
from pulumi.provider.experimental import server
from pulumi.provider.experimental.property_value import PropertyValue

from muster.schemas.diagnostics import MusterError
from muster.stacks.kubernetes import changes, names, sites
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.objects import CLAIMS
from muster.stacks.pulumi.provider_errors import as_message

T = TypeVar("T")
Properties = dict[str, PropertyValue]

_pool = ThreadPoolExecutor(32)  # as many as Pulumi's steps, since a deletion waits
_api = functools.cache(sites.connect_helper)


class KubernetesProvider(rpc.Provider):
    """Manages objects with the inputs `plural`, `manifest` and `changeable`. Only the last is ever updated."""

    async def diff(self, request: rpc.DiffRequest) -> rpc.DiffResponse:
        has_changed = request.old_state["changeable"].value != request.new_inputs["changeable"].value
        return rpc.DiffResponse(changes=has_changed, diffs=["changeable"] if has_changed else [])

    async def create(self, request: rpc.CreateRequest) -> rpc.CreateResponse:
        given = request.properties
        if request.preview:
            return rpc.CreateResponse("", given)
        wanted = (_plural(given), _decoded(given, "manifest"), _decoded(given, "changeable"))
        return rpc.CreateResponse(names.id_of(await _run(lambda api: changes.create(api, *wanted))), given)

    async def read(self, request: rpc.ReadRequest) -> rpc.ReadResponse:
        if await _run(lambda api: _find(api, _plural(request.properties), request.resource_id)):
            return rpc.ReadResponse(request.resource_id, request.properties, request.inputs)
        return rpc.ReadResponse("")

    async def update(self, request: rpc.UpdateRequest) -> rpc.UpdateResponse:
        plural = _plural(request.news)
        patch = changes.patch_between(_decoded(request.olds, "changeable"), _decoded(request.news, "changeable"))

        def amend(api: Api) -> None:
            if found := _find(api, plural, request.resource_id):
                changes.amend(api, plural, found, patch)

        if not request.preview:
            await _run(amend)
        return rpc.UpdateResponse(request.news)

    async def delete(self, request: rpc.DeleteRequest) -> None:
        """Deletes anything but a claim, whose data goes only where muster's plan said so."""
        if (plural := _plural(request.properties)) != CLAIMS:
            await _run(lambda api: changes.delete(api, plural, [request.resource_id]))


def _plural(properties: Properties) -> str:
    return str(properties["plural"].value)


def _decoded(properties: Properties, name: str) -> Manifest:
    return dict(json.loads(str(properties[name].value)))


def _find(api: Api, plural: str, object_id: str) -> Manifest | None:
    found = api.get(plural, names.name_in(object_id))
    return found if found and names.id_of(found) == object_id else None


async def _run(action: Callable[[Api], T]) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(_pool, lambda: action(_api()))
    except MusterError as problem:
        raise RuntimeError(as_message(problem)) from None


if __name__ == "__main__":
    server.main(sys.argv[1:], "1.0.0", KubernetesProvider())
