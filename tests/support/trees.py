"""Writes a folder of files, and scans the current folder as a plan does."""

from muster.engine.files.scanning import scan
from tests.support.model import spec_from


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def tree(**keys):
    return scan(spec_from(keys or {"workdir": "."}), None)


def names(found):
    return {path.removeprefix("~/sky_workdir/") for path in found}
