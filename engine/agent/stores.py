"""The stores that this node reaches with keys. Each has rclone's settings in a private file, `stores/PLACE`."""

from __future__ import annotations

from . import buckets, masks, rclone
from .files import load, publish
from .messages import remote


@remote
def set_keys(place: str, settings: dict[str, str], source: str) -> None:
    """Stores the settings if they can read `source`, and else keeps the old ones. Mounts take new ones at once."""
    text = "[bucket]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())
    if load(rclone.stores_folder() / place) == text:
        return
    masks.add([value for name, value in settings.items() if name in ("access_key_id", "secret_access_key")])
    rclone.stores_folder().mkdir(mode=0o700, exist_ok=True)
    trial = f"{place}.trial"
    try:
        publish(rclone.stores_folder() / trial, text, flush=True)
        rclone.await_access(trial, source)
        with buckets.stopped(place):
            (rclone.stores_folder() / trial).replace(rclone.stores_folder() / place)
    finally:
        (rclone.stores_folder() / trial).unlink(missing_ok=True)


@remote
def keep_only(places: list[str]) -> None:
    """Removes the keys of the other stores."""
    for file in rclone.stores_folder().glob("*"):
        if file.name not in places:
            file.unlink()
