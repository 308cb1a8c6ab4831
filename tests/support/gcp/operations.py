"""Long-running operations. The effect takes place when the operation finishes, which is never at once."""

import copy
import http

from tests.support.gcp.refusals import OperationFailed
from tests.support.gcp.world import COMPUTE, Pending, answers, last, now

_SCOPES = ("zone", "region", "global")
_TPU_TYPES = "type.googleapis.com/google.cloud.tpu.v2."


def compute_operation(world, call, target, effect=lambda: None):
    parts = target.split("/")
    scope = "/".join(parts[: 3 if parts[2] == "global" else 4])
    path = f"{scope}/operations/operation-{world.number()}"
    operation = world.operations[path] = {
        "kind": "compute#operation",
        "id": world.number(),
        "name": last(path),
        "selfLink": COMPUTE + path,
        "operationType": call.method.rpartition(".")[2],
        "targetLink": COMPUTE + target,
        "status": "RUNNING",
        "progress": 0,
        "insertTime": now(),
    } | ({} if parts[2] == "global" else {parts[2][:-1]: COMPUTE + scope})

    def finish():
        try:
            effect()
        except OperationFailed as failed:
            error = {"code": failed.code, "message": failed.message, "errorDetails": failed.details}
            operation["error"] = {"errors": [error]}
            operation["httpErrorStatusCode"] = failed.status
            operation["httpErrorMessage"] = http.HTTPStatus(failed.status).phrase.upper()
        operation.update(status="DONE", progress=100, endTime=now())

    world.pending[path] = Pending(call.method, finish)
    return operation


def tpu_operation(world, call, target, effect):
    path = f"{target.rpartition('/nodes/')[0]}/operations/operation-{world.number()}"
    verb = call.method.rpartition(".")[2].replace("patch", "update")
    metadata = {"@type": _TPU_TYPES + "OperationMetadata", "createTime": now(), "target": target, "verb": verb}
    operation = world.operations[path] = {"name": path, "metadata": metadata | {"apiVersion": "v2"}, "done": False}

    def finish():
        try:
            effect()
        except OperationFailed as failed:
            operation["error"] = {"code": failed.code, "message": failed.message}
        else:
            node = copy.deepcopy(world.resources.get(target))
            empty = {"@type": "type.googleapis.com/google.protobuf.Empty"}
            operation["response"] = {"@type": _TPU_TYPES + "Node", **node} if node else empty
        operation["metadata"]["endTime"] = now()
        operation["done"] = True

    world.pending[path] = Pending(call.method, finish)
    return operation


@answers(*(f"compute.{scope}Operations.get" for scope in _SCOPES), "tpu.projects.locations.operations.get")
def get(world, call):
    return world.poll(call.path)


@answers(*(f"compute.{scope}Operations.wait" for scope in _SCOPES))
def wait(world, call):
    return world.poll(call.parent)


@answers("tpu.projects.locations.operations.list")
def list_tpu_operations(world, call):
    found = [operation for path, operation in world.operations.items() if path.startswith(call.path + "/")]
    return world.page(call, found, "operations")
