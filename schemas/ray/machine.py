"""What a `node_config` comes to, on any cloud."""

from dataclasses import dataclass, field

from muster.schemas.spec import Resources

OWN_KEY = "machines get the cluster's own key."
HOW_TO_LOG_IN = "Use `muster ssh`, or put your public key in ssh_keys."
ONE_DISK = "a machine has only its boot disk."
DISK_GOES = "a machine's disk is deleted with it."
ONE_INTERFACE = "a machine has one network interface."
PUBLIC_OR_NOT = "the machines all have a public address, or with provider.use_internal_ips none has."


@dataclass(frozen=True)
class NodeConfig:
    """All but `resources` is where the machine may be, on which a cluster's node types must agree."""

    resources: Resources = field(default_factory=Resources)
    zones: tuple[str, ...] = ()
    vpcs: tuple[str, ...] = ()
    subnets: tuple[str, ...] = ()
    firewall: tuple[str, ...] = ()  # security groups that stand in for muster's


def given(*texts: str) -> tuple[str, ...]:
    return tuple(sorted({text for text in texts if text}))
