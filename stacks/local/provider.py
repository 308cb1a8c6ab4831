"""The Pulumi provider of local nodes. The engine starts it as `pulumi-resource-musterlocal`."""

import asyncio
import json
import sys
from pathlib import Path

from pulumi.provider.experimental import provider as rpc
from pulumi.provider.experimental import server
from pulumi.provider.experimental.property_value import PropertyValue

from muster.stacks.local import records
from muster.stacks.local.node import LocalNode

Properties = dict[str, PropertyValue]


class LocalProvider(rpc.Provider):
    """Manages nodes, whose ids are their folders. None is replaced in place: a replacement is another resource."""

    async def diff(self, request: rpc.DiffRequest) -> rpc.DiffResponse:
        changed = [name for name, value in request.new_inputs.items() if request.old_state.get(name) != value]
        return rpc.DiffResponse(changes=bool(changed), diffs=changed)

    async def create(self, request: rpc.CreateRequest) -> rpc.CreateResponse:
        folder = str(request.properties["folder"].value)
        if not request.preview:
            node = LocalNode(Path(folder))
            node.set_boot_script(str(request.properties["bootScript"].value))
            await asyncio.to_thread(_converge, node, request.properties, restart=False)
        return rpc.CreateResponse(folder, request.properties)

    async def read(self, request: rpc.ReadRequest) -> rpc.ReadResponse:
        node = LocalNode(Path(request.resource_id))
        if not node.folder.is_dir() or node.has_deleted_itself:
            return rpc.ReadResponse("")
        power = {"power": PropertyValue("running" if node.endpoint() else "stopped")}
        return rpc.ReadResponse(request.resource_id, request.properties | power, request.inputs)

    async def update(self, request: rpc.UpdateRequest) -> rpc.UpdateResponse:
        if not request.preview:
            restart = any(request.olds.get(name) != request.news.get(name) for name in ("hardware", "volumes"))
            await asyncio.to_thread(_converge, LocalNode(Path(request.resource_id)), request.news, restart)
        return rpc.UpdateResponse(request.news)

    async def delete(self, request: rpc.DeleteRequest) -> None:
        await asyncio.to_thread(LocalNode(Path(request.resource_id)).delete)


def _converge(node: LocalNode, wanted: Properties, restart: bool) -> None:
    node.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if "deletesItself" not in wanted:
        node.keep_at_power_off()
    if wanted["power"].value == "stopped":
        node.stop()
    elif restart or not node.endpoint():
        volumes = json.loads(str(wanted["volumes"].value)) if "volumes" in wanted else {}
        volumes[records.ON_NODE] = str(records.shared_folder(node.folder))
        node.start(str(wanted["publicKey"].value), bool(wanted["confined"].value), volumes)
    if "deletesItself" in wanted:
        node.delete_at_power_off()


if __name__ == "__main__":
    server.main(sys.argv[1:], "1.0.0", LocalProvider())
