"""A test-only Pulumi provider that hands every decision to a real Terraform provider.

Started by the Pulumi engine through the launcher that the emulator writes, with the package's name.
"""

import base64
import functools
import importlib
import json
import os
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict

from tests.support.bridge import tpu_vm
from tests.support.bridge.partial import InitFailed
from tests.support.bridge.protocol import pb, plugin_pb2
from tests.support.bridge.shapes import Field, Object, keep_live, propose, same, shape, steps, to_pulumi, to_terraform
from tests.support.bridge.tfplugin import MESSAGES, Terraform, errors, pack, unpack

TERRAFORM_NAME = {"aws": "aws", "gcp": "google"}
IRREGULAR = {"gcp:serviceaccount/account:Account": "google_service_account"}
NAMED_BY = {"aws_key_pair": "keyName", "aws_s3_bucket": "bucket", "google_service_account": "accountId"}
PRIVATE = "__private"


@dataclass(frozen=True)
class Kind:
    """One resource type."""

    name: str
    fields: list[Field]

    def config(self, inputs: Any) -> Object:
        return to_terraform(self.fields, MessageToDict(inputs))

    def wanted(self, request: Any, prior: Object) -> Object:
        """The new inputs. As in Pulumi's plugin, a field whose changes are ignored takes its live value."""
        config = self.config(request.news)
        for path in request.ignoreChanges:
            config = keep_live(self.fields, steps(path), prior, config)
        return config

    def state(self, outputs: Any, id_: str) -> tuple[Object, bytes]:
        values = MessageToDict(outputs)
        return to_terraform(self.fields, values | {"id": id_}), base64.b64decode(values.get(PRIVATE, ""))

    def outputs(self, reply: Any) -> Object:
        return to_pulumi(self.fields, unpack(reply.state)) | {PRIVATE: base64.b64encode(reply.private).decode()}


def _at(value: Any, path: Any) -> Any:
    for step in path.steps:
        try:
            value = value[step.name or step.key or step.index]
        except (LookupError, TypeError):
            return None
    return value


def _type_of(request: Any) -> str:
    return request.urn.split("::")[2].split("$")[-1] if getattr(request, "urn", "") else ""


class Provider:
    """Each capitalised method answers the Pulumi RPC of that name."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.settings = json.loads(os.environ[f"BRIDGE_{package.upper()}"])
        self.terraform = Terraform(Path(self.settings["binary"]))
        self._kinds = functools.cache(self._cached_kind)
        self._importing = threading.Lock()
        self.stand_ins: Object = {}  # by type, for what the Terraform provider lacks

    def kind(self, token: str) -> Kind:
        with self._importing:  # the SDK's lazy modules are not safe to load from two threads
            return self._kinds(token)

    def _cached_kind(self, token: str) -> Kind:
        """Importing the SDK's classes takes longer than all else that a plugin does."""
        cache = Path(os.environ["BRIDGE_CACHE"], token.replace("/", "."))
        if not cache.exists():
            draft = cache.with_name(f"draft-{os.getpid()}")
            draft.write_bytes(pickle.dumps(vars(self._kind(token))))
            draft.replace(cache)
        return Kind(**pickle.loads(cache.read_bytes()))

    @functools.cached_property
    def schema(self) -> Any:
        cache = Path(self.settings["schema_cache"])
        if not cache.exists():
            draft = cache.with_suffix(f".{os.getpid()}")
            draft.write_bytes(self.terraform.call("GetSchema").SerializeToString())
            draft.replace(cache)
        return MESSAGES["GetSchemaReply"].FromString(cache.read_bytes())

    def _kind(self, token: str) -> Kind:
        """aws:ec2/vpc:Vpc is aws_vpc, and aws is the provider itself."""
        if token == self.package:
            return Kind(
                token, shape(self.schema.provider.block, importlib.import_module(f"pulumi_{token}").ProviderArgs)
            )
        _, module, member = re.split(r"/\w+:|:", token)
        sdk_type = getattr(importlib.import_module(f"pulumi_{self.package}.{module}"), member)
        snake = re.sub(r"(?<![A-Z])(?=[A-Z])|(?=[A-Z][a-z])", "_", member).lower()
        blocks = {entry.name: entry.schema.block for entry in self.schema.resources}
        for infix in (f"_{module}", "", f"_{module[:3]}"):  # the last is for ec2transitgateway.InstanceState
            if (name := IRREGULAR.get(token, TERRAFORM_NAME[self.package] + infix + snake)) in blocks:
                return Kind(name, shape(blocks[name], sdk_type))
        raise LookupError(f"the Terraform provider has nothing for {token}")

    def _kind_of(self, request: Any) -> Kind:
        return self.kind(_type_of(request))

    def _plan(self, kind: Kind, prior: Object | None, private: bytes, config: Object) -> Any:
        proposed = propose(kind.fields, prior, config)
        values = {"prior": pack(prior), "proposed": pack(proposed), "config": pack(config)}
        return self.terraform.call("PlanResourceChange", type=kind.name, private=private, **values)

    def _change(self, kind: Kind, prior: Object | None, private: bytes, config: Object, preview: bool) -> Object:
        reply = self._plan(kind, prior, private, config)
        if not preview:
            values = {"prior": pack(prior), "planned": reply.state, "config": pack(config)}
            reply = self.terraform.call(
                "ApplyResourceChange", check=False, type=kind.name, private=reply.private, **values
            )
            if reasons := errors(reply):
                outputs = kind.outputs(reply) if unpack(reply.state) else {}
                if id_ := outputs.pop("id", ""):
                    raise InitFailed(id_, outputs, reasons)
                raise RuntimeError("; ".join(reasons))
        return kind.outputs(reply)

    def GetPluginInfo(self, request: Empty) -> Any:
        return plugin_pb2.PluginInfo(version=os.environ["BRIDGE_VERSION"])

    def Configure(self, request: pb.ConfigureRequest) -> Any:
        fields = self.kind(self.package).fields
        given = self.settings.get("config", {}) | MessageToDict(request.args)
        self.stand_ins[tpu_vm.TOKEN] = tpu_vm.TpuVm(given)
        values = {  # the SDK sends whatever is not a string as JSON text
            f.key: json.loads(value) if isinstance(value, str) and f.kind != "string" else value
            for f in fields
            if (value := given.get(f.key)) is not None
        }
        config = to_terraform(fields, values)
        self.terraform.call("Configure", version="1.9.0", config=pack(config))
        return pb.ConfigureResponse(supportsPreview=True)

    def Check(self, request: pb.CheckRequest) -> Any:
        kind = self._kind_of(request)
        config = pack(kind.config(request.news))
        reply = self.terraform.call("ValidateResourceTypeConfig", check=False, type=kind.name, config=config)
        return pb.CheckResponse(inputs=request.news, failures=[pb.CheckFailure(reason=e) for e in errors(reply)])

    def Diff(self, request: pb.DiffRequest) -> Any:
        kind = self._kind_of(request)
        prior, private = kind.state(request.olds, request.id)
        reply = self._plan(kind, prior, private, kind.wanted(request, prior))
        planned = unpack(reply.state)
        forcing = {p.steps[0].name for p in reply.replace if not same(_at(prior, p), _at(planned, p))} - {"id"}
        changed = [f for f in kind.fields if not same(prior[f.name], planned[f.name])]
        if forcing:  # the plan is then that of a new resource, with everything computed unknown again
            old, new = MessageToDict(request.old_inputs), MessageToDict(request.news)
            changed = [f for f in changed if f.name in forcing or old.get(f.key) != new.get(f.key)]
        update, replace = pb.PropertyDiff.UPDATE, pb.PropertyDiff.UPDATE_REPLACE
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if changed else pb.DiffResponse.DIFF_NONE,
            diffs=[f.key for f in changed],
            replaces=[f.key for f in changed if f.name in forcing],
            detailedDiff={f.key: pb.PropertyDiff(kind=replace if f.name in forcing else update) for f in changed},
            hasDetailedDiff=True,
            deleteBeforeReplace=bool(forcing) and NAMED_BY.get(kind.name, "name") in request.news,
        )

    def Create(self, request: pb.CreateRequest) -> Any:
        kind = self._kind_of(request)
        outputs: Any = self._change(kind, None, b"", kind.config(request.properties), request.preview)
        id_ = outputs.pop("id", "")
        return pb.CreateResponse(id="" if request.preview else id_, properties=outputs)

    def Update(self, request: pb.UpdateRequest) -> Any:
        kind = self._kind_of(request)
        prior, private = kind.state(request.olds, request.id)
        outputs: Any = self._change(kind, prior, private, kind.wanted(request, prior), request.preview)
        outputs.pop("id")
        return pb.UpdateResponse(properties=outputs)

    def Read(self, request: pb.ReadRequest) -> Any:
        kind = self._kind_of(request)
        state, private = kind.state(request.properties, request.id)
        reply = self.terraform.call("ReadResource", type=kind.name, state=pack(state), private=private)
        if unpack(reply.state) is None:
            return pb.ReadResponse()
        outputs: Any = kind.outputs(reply)
        return pb.ReadResponse(id=outputs.pop("id"), properties=outputs, inputs=request.inputs)

    def Delete(self, request: pb.DeleteRequest) -> Any:
        kind = self._kind_of(request)
        state, private = kind.state(request.properties, request.id)
        values = {"prior": pack(state), "planned": pack(None), "config": pack(None)}
        self.terraform.call("ApplyResourceChange", type=kind.name, private=private, **values)
        return Empty()


def _handler(provider: Provider, name: str, request_type: Any) -> Any:
    def handle(data: bytes, context: grpc.ServicerContext) -> Any:
        request = request_type.FromString(data)
        try:
            return getattr(provider.stand_ins.get(_type_of(request), provider), name)(request).SerializeToString()
        except InitFailed as failed:
            failed.abort(context)
        except (RuntimeError, LookupError, ValueError) as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))

    return grpc.unary_unary_rpc_method_handler(handle)


def main(package: str) -> None:
    provider = Provider(package)
    handlers = {
        rpc.name: _handler(provider, rpc.name, getattr(pb, rpc.input_type.name, Empty))
        for rpc in pb.DESCRIPTOR.services_by_name["ResourceProvider"].methods
        if hasattr(provider, rpc.name)
    }
    service = grpc.method_handlers_generic_handler("pulumirpc.ResourceProvider", handlers)
    server = grpc.server(ThreadPoolExecutor(32), [service])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    provider.terraform.process.wait()


if __name__ == "__main__":
    main(sys.argv[1])
