"""The base of every type that is stored."""

from msgspec import Struct


class Value(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An immutable value. It is stored without its defaults, so that a new field changes no fingerprint.

    An older release reads it until the new field is used, and then refuses it rather than drop that field.
    """
