"""Keeps an interrupt that strikes in a finalizer, where Python would print it and go on."""

import sys


def keep_interrupts() -> None:
    """Has such an interrupt raised again, at the next call. It is for a program's entry point."""
    sys.unraisablehook = _on_unraisable


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        sys.setprofile(_raise_at_call)
    else:
        sys.__unraisablehook__(unraisable)


def _raise_at_call(frame: object, event: str, argument: object) -> None:
    if event in ("call", "c_call"):
        raise KeyboardInterrupt  # which also unsets this function
