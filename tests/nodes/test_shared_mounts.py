"""A bucket that a container must see is open to the container's user and the SSH user, and to no other."""

import os

import pytest

from tests.support.bash_agent import agent

pytestmark = pytest.mark.unit
CLOSED = "--allow-other --default-permissions --umask"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, f"{CLOSED} 077"),
        ({"facts": "", "user": "0"}, f"{CLOSED} 077"),
        ({"facts": "", "user": str(os.getuid())}, f"{CLOSED} 077"),
        ({"facts": "", "user": "4322"}, f"{CLOSED} 007 --uid 4322"),
        ({"facts": ""}, "--allow-other"),  # made by an earlier release, for a user that is not on record
    ],
)
def test_the_mounts_permissions_follow_the_containers_user(tmp_path, files, expected):
    (tmp_path / "container").mkdir()
    for name, text in files.items():
        (tmp_path / "container" / name).write_text(text)
    assert agent(tmp_path, {}, "node=.; echo $(shared_mount_options)") == expected
