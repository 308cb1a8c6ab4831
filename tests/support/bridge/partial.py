"""How Pulumi's plugins answer when a create or an update fails, and Terraform's provider still returns a state."""

import grpc
from google.rpc import status_pb2

from tests.support.bridge.protocol import pb
from tests.support.bridge.shapes import Object


class InitFailed(Exception):
    """The engine records `outputs` beside the error. After an update they are the wanted values, not the live ones."""

    def __init__(self, id_: str, outputs: Object, reasons: list[str]) -> None:
        super().__init__("; ".join(reasons))
        self._detail = pb.ErrorResourceInitFailed(id=id_, properties=outputs, reasons=reasons)

    def abort(self, context: grpc.ServicerContext) -> None:
        status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0], message=str(self))
        status.details.add().Pack(self._detail)
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        context.abort(grpc.StatusCode.UNKNOWN, str(self))
