"""Serves gcp:tpu/v2Vm:V2Vm, which only Google's beta provider has, with that provider's behaviour and messages."""

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict

from tests.support.bridge.partial import InitFailed
from tests.support.bridge.protocol import pb
from tests.support.bridge.shapes import Object, same, steps

TOKEN = "gcp:tpu/v2Vm:V2Vm"
_IN_PLACE = ("description", "dataDisks", "metadata", "tags", "labels")
_BLOCKS = ("networkConfig", "schedulingConfig", "serviceAccount", "shieldedInstanceConfig")
_SENT = (*_IN_PLACE, *_BLOCKS, "acceleratorType", "runtimeVersion", "cidrBlock")
_INPUTS = (*_SENT, "name", "zone", "project")
# Left out of the program, these keep the value that the service chose.
_COMPUTED = {"acceleratorType", "cidrBlock", "networkConfig", "serviceAccount", "zone", "project"}
_COMPUTED |= {"network", "subnetwork", "email", "scopes"}
_ADDED_SCOPE = "https://www.googleapis.com/auth/pubsub"


class _Refused(RuntimeError):
    def __init__(self, doing: str, error: Object) -> None:
        super().__init__(f"{doing}: googleapi: Error {error['code']}: {error['message']}")
        self.status = error["code"]


def _send(doing: str, verb: str, path: str, body: Object | None = None) -> Any:
    headers = {"Authorization": f"Bearer {os.environ['GOOGLE_OAUTH_ACCESS_TOKEN']}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(os.environ["GOOGLE_TPU_V2_CUSTOM_ENDPOINT"] + path, data, headers, method=verb)
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as refusal:
        raise _Refused(doing, json.load(refusal)["error"]) from None
    except http.client.RemoteDisconnected:  # the provider's transport sends it again
        return _send(doing, verb, path, body)


def _finish(operation: Object, activity: str, prefix: str = "") -> None:
    waiting = f"{prefix}Error waiting for {activity} Vm"
    while not operation.get("done"):
        time.sleep(0.05)
        operation = _send(f"{waiting}: error while retrieving operation", "GET", operation["name"])
    if error := operation.get("error"):
        raise RuntimeError(f"{waiting}: Error code {error['code']}, message: {error['message']}")


def _renamed(block: Object, old: str, new: str) -> Object:
    return {new if key == old else key: value for key, value in block.items()}


def _outputs(path: str, labels: Object | None) -> Object:
    """`labels` shows only those that the program manages."""
    node = _send(f'Error when reading or editing TpuV2Vm "{path}"', "GET", path)
    _, project, _, zone, _, name = path.split("/")
    live = node.get("labels", {})
    managed = {key: live[key] for key in labels or {} if key in live}
    endpoints = [
        {
            "ipAddress": e["ipAddress"],
            "port": e["port"],
            "accessConfigs": [e["accessConfig"]] if e["accessConfig"] else [],
        }
        for e in node.get("networkEndpoints", ())
    ]
    return {key: node[key] for key in (*_SENT, "state", "health", "apiVersion") if node.get(key)} | {
        "name": name,
        "zone": zone,
        "project": project,
        "labels": managed,
        "pulumiLabels": managed,
        "effectiveLabels": live,
        "serviceAccount": _renamed(node["serviceAccount"], "scope", "scopes"),
        "networkEndpoints": endpoints,
    }


def _differs(key: str, old: Any, new: Any) -> bool:
    if new is None and key in _COMPUTED:
        return False
    if key in _BLOCKS:
        # The service returns a block of nothing but false as empty, and the provider reads that as no block.
        if new is not None and not old:
            return True
        return any(_differs(k, (old or {}).get(k), (new or {}).get(k)) for k in {*(old or {}), *(new or {})})
    if key == "scopes":
        old, new = ([scope for scope in scopes or () if scope != _ADDED_SCOPE] for scopes in (old, new))
    return not same(old, new)


def _wanted(request: Any) -> tuple[Object, Object]:
    """The state, and the new inputs with live values where changes are ignored."""
    old, new = MessageToDict(request.olds), MessageToDict(request.news)
    for *parents, leaf in map(steps, request.ignoreChanges):
        source, sink = old, new
        for key in parents:
            source, sink = source.get(key) or {}, sink.get(key) or {}
        sink[leaf] = source.get(leaf)
    return old, new


class TpuVm:
    """Each method answers the Pulumi RPC of that name."""

    def __init__(self, config: Object) -> None:
        self._config = config

    def Check(self, request: pb.CheckRequest) -> Any:
        news = MessageToDict(request.news)
        reasons = [f"the stand-in lacks {key}" for key in news if key not in _INPUTS and not key.startswith("__")]
        reasons += [f"{key} is required" for key in ("name", "runtimeVersion") if key not in news]
        return pb.CheckResponse(inputs=request.news, failures=[pb.CheckFailure(reason=r) for r in reasons])

    def Diff(self, request: pb.DiffRequest) -> Any:
        old, new = _wanted(request)
        changed = [key for key in _INPUTS if _differs(key, old.get(key), new.get(key))]
        forcing = [key for key in changed if key not in _IN_PLACE]
        update, replace = pb.PropertyDiff.UPDATE, pb.PropertyDiff.UPDATE_REPLACE
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if changed else pb.DiffResponse.DIFF_NONE,
            diffs=changed,
            replaces=forcing,
            detailedDiff={key: pb.PropertyDiff(kind=replace if key in forcing else update) for key in changed},
            hasDetailedDiff=True,
            deleteBeforeReplace=bool(forcing),
        )

    def Create(self, request: pb.CreateRequest) -> Any:
        if request.preview:
            return pb.CreateResponse(properties=request.properties)
        inputs = self._config | MessageToDict(request.properties)
        body = {"acceleratorType": "v2-8"} | {key: inputs[key] for key in (*_SENT, "name") if inputs.get(key)}
        if "serviceAccount" in body:
            body["serviceAccount"] = _renamed(body["serviceAccount"], "scopes", "scope")
        nodes = f"projects/{inputs['project']}/locations/{inputs['zone']}/nodes"
        operation = _send("Error creating Vm", "POST", f"{nodes}?nodeId={inputs['name']}", body)
        _finish(operation, "Creating", "Error waiting to create Vm: ")
        path = f"{nodes}/{inputs['name']}"
        try:  # until here, the provider gives up its id on a failure
            return pb.CreateResponse(id=path, properties=_outputs(path, inputs.get("labels")))
        except RuntimeError as error:
            raise InitFailed(path, MessageToDict(request.properties), [str(error)]) from None

    def Update(self, request: pb.UpdateRequest) -> Any:
        old, new = _wanted(request)
        wanted = old | {key: new.get(key) for key in _IN_PLACE}
        if request.preview:
            return pb.UpdateResponse(properties=wanted)
        foreign = {key: value for key, value in old["effectiveLabels"].items() if key not in old["labels"]}
        body = {key: new[key] for key in _IN_PLACE if new.get(key)} | {"labels": foreign | (new.get("labels") or {})}
        try:
            if mask := ",".join(key for key in _IN_PLACE if _differs(key, old.get(key), new.get(key))):
                doing = f'Error updating Vm "{request.id}"'
                _finish(_send(doing, "PATCH", f"{request.id}?updateMask={mask}", body), "Updating")
            return pb.UpdateResponse(properties=_outputs(request.id, new.get("labels")))
        except RuntimeError as error:
            raise InitFailed(request.id, wanted, [str(error)]) from None

    def Read(self, request: pb.ReadRequest) -> Any:
        try:
            outputs = _outputs(request.id, MessageToDict(request.properties).get("labels"))
        except _Refused as refusal:
            if refusal.status != 404:
                raise
            return pb.ReadResponse()
        return pb.ReadResponse(id=request.id, properties=outputs, inputs=request.inputs)

    def Delete(self, request: pb.DeleteRequest) -> Any:
        try:
            _finish(_send("Error when reading or editing Vm", "DELETE", request.id), "Deleting")
        except _Refused as refusal:
            if refusal.status != 404:
                raise
        return Empty()
