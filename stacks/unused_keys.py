"""Finds the keys that a spec sets and a cloud does not read, so that one added later is not ignored in silence."""

from muster.schemas.spec import Network, Resources

_AS_WRITTEN = {"images": "image_id", "runtime_version": "accelerator_args"}


def unused_keys(section: Resources | Network, *used: str) -> list[str]:
    unset = type(section)()
    given = (name for name in section.__struct_fields__ if getattr(section, name) != getattr(unset, name))
    return [_AS_WRITTEN.get(name, name) for name in given if name not in used]
