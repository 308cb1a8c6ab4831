"""AWS's error codes, sorted by whether and where trying again can help."""

import re

from muster.schemas.diagnostics import error
from muster.stacks.errors import CloudError, ErrorKind
from muster.stacks.pulumi.plugin_errors import GAVE_UP_WAITING, NO_ANSWER

_KINDS: dict[ErrorKind, str] = {
    "quota": "VcpuLimitExceeded InstanceLimitExceeded MaxSpotInstanceCountExceeded VolumeLimitExceeded "
    "VpcLimitExceeded InternetGatewayLimitExceeded MaxIOPSLimitExceeded PendingVerification OptInRequired "
    "SecurityGroupLimitExceeded NetworkInterfaceLimitExceeded ResourceLimitExceeded",
    "capacity": "InsufficientInstanceCapacity InsufficientHostCapacity InsufficientCapacity UnfulfillableCapacity "
    "InsufficientVolumeCapacity InsufficientFreeAddressesInSubnet ReservationCapacityExceeded SpotMaxPriceTooLow "
    "Unsupported SpotInstanceTermination",
    "transient": "RequestLimitExceeded Throttling ThrottlingException SlowDown InternalError InternalFailure "
    "ServiceUnavailable Unavailable DependencyViolation IncorrectInstanceState InvalidGroup.NotFound "
    "InvalidKeyPair.NotFound InvalidSubnetID.NotFound InvalidInstanceID.NotFound InvalidPlacementGroup.Unknown "
    "InvalidVpcID.NotFound ConcurrentModification OperationAborted TooManyRequestsException "
    "InvalidPlacementGroup.InUse InvalidRouteTableID.NotFound InvalidInternetGatewayID.NotFound RequestTimeout",
}
_KNOWN_CODE = re.compile(rf"\b(Client\.InternalError|{'|'.join(' '.join(_KINDS.values()).split())}): (.*)")
# Bare metal can take longer to shut down than the provider waits.
_SLOW_SHUTDOWN = re.compile(rf"{GAVE_UP_WAITING} '(stopped|terminated)'")
# The SDK sends a call again when its answer is lost, and hears that it is done already. What muster names holds the
# lineage, so it is no one else's: the next try clears it as a stray, or goes on with it.
_SENT_TWICE = re.compile(
    r"\b(Invalid(KeyPair|Group|PlacementGroup|Permission)\.Duplicate|InvalidPermission\.NotFound"
    r"|InvalidSubnet\.Conflict|Resource\.AlreadyAssociated|RouteAlreadyExists|EntityAlreadyExists"
    r"|BucketAlreadyOwnedByYou|InstanceSessionsPerInstanceProfile): .*"
)
_SUMMARIES = {"quota": "Over quota", "capacity": "No capacity", "transient": "AWS is busy"}
_FIXES = {
    "quota": "Ask for more in the Service Quotas console, or allow other regions.",
    "capacity": "Allow other zones or machines, or keep trying with --retry-until-up.",
    "transient": "Run the same command again.",
}
DENIED = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException", "403")


def classify(text: str) -> CloudError:
    """`text` is a message from boto3, or from the Go SDK inside Pulumi's plugin."""
    if repeated := _SENT_TWICE.search(text):
        return CloudError("transient", error("An answer from AWS was lost", repeated[0], _FIXES["transient"]))
    found = re.search(r"api error ([\w.]+): (.*)|An error occurred \(([\w.]+)\).*?operation[^:]*: (.*)", text)
    if found:
        code, message = found[1] or found[3], (found[2] or found[4]).partition(" Encoded authorization")[0].strip()
    elif bare := _KNOWN_CODE.search(text):  # IAM's errors, and an instance that ended while it was being waited for
        code, message = bare[1], bare[2].strip()
    elif _SLOW_SHUTDOWN.search(text):
        return CloudError("busy", error("Still busy", text, _FIXES["transient"]))
    elif re.search(NO_ANSWER, text):
        return CloudError("transient", error("No answer from AWS", text, _FIXES["transient"]))
    else:
        return CloudError("permanent", error("AWS refused", text, "Mend the cause, and run the command again."))
    if code in DENIED:
        action = _denied_action(text, message)
        fix = f"Allow {action}. docs/guides/aws.md has the whole policy."
        return CloudError("permanent", error("Permission denied", f"AWS denied {action}: {message}", fix))
    if code == "Client.InternalError":
        fix = "Most often the disk's KMS key is disabled, or its policy does not let you use it."
        return CloudError("permanent", error("The machine ended as it started", f"{code}: {message}", fix))
    for kind, codes in _KINDS.items():
        if code in codes.split():
            return CloudError(kind, error(_SUMMARIES[kind], f"{code}: {message}", _FIXES[kind]))
    return CloudError(
        "permanent", error("AWS refused", f"{code}: {message}", "Mend the cause, and run the command again.")
    )


def _denied_action(text: str, message: str) -> str:
    """AWS's own word for it, or else the call that the SDK was making."""
    if named := re.search(r"perform: ([\w-]+:\w+)", message):
        return named[1]
    if go_call := re.search(r"operation error (\w+): (\w+)", text):
        return f"{go_call[1].lower()}:{go_call[2]}"
    boto_call = re.search(r"calling the (\w+) operation", text)
    return boto_call[1] if boto_call else "a call"
