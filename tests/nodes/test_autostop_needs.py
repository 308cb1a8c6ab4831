"""A node that could not power itself off says so, and takes no timer."""

import shutil

import pytest

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("config", "said"),
    [("power_off='sudo -n poweroff' peers=", "needs sudo"), ("power_off=true peers=node-1", "needs an ssh client")],
)
def test_autostop_is_refused_where_it_could_not_work(call, tmp_path, monkeypatch, config, said):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    status, errors = call("set_autostop", config)
    assert status == 1 and said in errors and not (tmp_path / "idle").exists()
