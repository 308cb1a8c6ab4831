"""Reads `config`, which overrides SkyPilot's own settings, and its older spelling."""

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, dotted, error, no_effect
from muster.schemas.document import Field
from muster.schemas.spec import ClusterSpec, Network


def sections(root: Field) -> tuple[Field, Field]:
    """Returns `config` and its older spelling, in order of precedence."""
    return root["config"], root["experimental"]["config_overrides"]


def setting(root: Field, part: str, key: str) -> Field:
    current, older = (section[part][key] for section in sections(root))
    return current or older


def cloud_networks(root: Field, spec: ClusterSpec, problems: list[Diagnostic]) -> dict[str, Network]:
    """Returns the network that `config.gcp` gives. It overrides muster.toml, and may not contradict `network`."""
    vpc, subnets = setting(root, "gcp", "vpc_name"), setting(root, "gcp", "subnet_names")
    given = [(field, key) for field, key in ((vpc, "vpc"), (subnets, "subnets")) if field.value]
    may_be_on_gcp = any(choice.cloud in (None, "gcp") for choice in spec.choices)
    own = root["network"]
    for field, key in given:
        if not may_be_on_gcp:
            problems.append(no_effect(f"{dotted(field.path)}: It is for GCP.", at=field.path))
        elif own[key] or own["create"].flag:
            detail = f"{dotted(field.path)} cannot be used with network.{key if own[key] else 'create'}."
            problems.append(error("Conflicting keys", detail, "Keep one.", at=field.path))
    if not (given and may_be_on_gcp):
        return {}
    kept = spec.network if own else replace(spec.network, create=False, vpc=None, subnets=())
    names = tuple(sorted(item.text for item in subnets.items()))
    return {"gcp": replace(kept, vpc=vpc.text or kept.vpc, subnets=names or kept.subnets)}
