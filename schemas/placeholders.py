"""Placeholders for the credentials that are typed into scripts. Only a node gets the text with its values back."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Mapping

from muster.schemas.credentials import is_credential, redacted

PREFIX = "MUSTER_SECRET_"
_PLACEHOLDER = re.compile(rf"\$\{{({PREFIX}[0-9A-F]{{6}})\}}")


@functools.cache
def placeholder_name(value: str) -> str:
    """Names a value, so that an edit to it is an edit to its script. The hash is slow and short, to leak little."""
    return PREFIX + hashlib.scrypt(os.fsencode(value), salt=b"muster", n=1 << 11, r=8, p=1, dklen=3).hex().upper()


def placeholder_for(value: str, found: dict[str, str]) -> str:
    """Returns the value's placeholder, and adds the value to `found`."""
    found[placeholder_name(value)] = value
    return f"${{{placeholder_name(value)}}}"


def with_placeholders(text: str, found: dict[str, str]) -> str:
    """Replaces each credential with its placeholder, and adds it to `found` under that name."""
    return redacted(text, lambda value: placeholder_for(value, found))


def named_with_placeholders(name: str, text: str, found: dict[str, str]) -> str:
    """Replaces the credentials in a header or a setting, whose name may say that the whole value is one."""
    if not (re.fullmatch(r"[^$\s]+", text) and is_credential(name, text)):
        return with_placeholders(text, found)
    return placeholder_for(text, found)


def names_in(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def with_values(text: str, secrets: Iterable[str | bytes]) -> str:
    """Puts back the values that are among `secrets`."""
    if not _PLACEHOLDER.search(text):
        return text
    return with_named_values(text, {placeholder_name(value): value for value in map(os.fsdecode, secrets)})


def with_named_values(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)
