"""muster's own lines in ~/.ssh come and go without touching the user's."""

from muster.engine.agent import ssh_files


def test_the_users_lines_mode_and_link_stay(agent):
    own = agent.home / "dotfiles/keys"
    own.parent.mkdir()
    own.write_text("the user's key")
    own.chmod(0o640)
    (agent.home / ".ssh").mkdir()
    (agent.home / ".ssh/authorized_keys").symlink_to(own)
    agent.node.call(ssh_files.admit, ["first"])
    agent.node.call(ssh_files.admit, ["second", "third"])
    assert [line for line in own.read_text().split("\n") if not line.startswith("#")] == [
        "second",
        "third",
        "the user's key",
    ]
    assert own.stat().st_mode & 0o777 == 0o640
