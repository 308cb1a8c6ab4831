"""A translated `node_config`, and the messages that the clouds share."""

from msgspec import Struct

from muster.schemas.spec import Resources

OWN_KEY = "machines get the cluster's own key."
HOW_TO_LOG_IN = "Use `muster ssh`, or put your public key in ssh_keys."
ONE_DISK = "a machine has only its boot disk."
DISK_IS_DELETED = "a machine's disk is deleted with it."
ONE_INTERFACE = "a machine has one network interface."
ALL_PUBLIC_OR_NONE = "the machines all have a public address, or with provider.use_internal_ips none has."


class NodeConfig(Struct, frozen=True):
    """A machine, and where it may be placed. A cluster's node types must agree on the placement."""

    resources: Resources = Resources()
    zones: tuple[str, ...] = ()
    vpcs: tuple[str, ...] = ()
    subnets: tuple[str, ...] = ()
    firewall: tuple[str, ...] = ()  # security groups that replace muster's


def distinct(*texts: str) -> tuple[str, ...]:
    return tuple(sorted({text for text in texts if text}))
