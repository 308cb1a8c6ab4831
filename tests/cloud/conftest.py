import os

import pytest


@pytest.fixture
def real(lab):
    """A lab with the caller's own credentials. Whatever happens, its cluster is destroyed."""
    guards = ("MUSTER_", "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK")
    lab.env = {name: value for name, value in os.environ.items() if not name.startswith(guards)}
    yield lab
    print(f"If this fails, finish with: muster destroy train -C {lab.project}")
    lab.run("destroy", "train", "-y", code=None)
