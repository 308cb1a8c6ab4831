"""A workdir from git, on the node."""

import subprocess

import pytest

from muster.engine.agent import checkout
from muster.schemas.diagnostics import MusterError


def commit(source, files):
    git = ["git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    source.mkdir(exist_ok=True)
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "rm", "-qr", "--ignore-unmatch", "."], check=True)
    for name, text in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    for words in (["add", "."], ["commit", "-qm", "next"]):
        subprocess.run([*git, *words], check=True)


def test_a_checkout_names_what_it_would_replace_and_spares_the_rest(agent, tmp_path):
    node, source, folder = agent.node, tmp_path / "source", agent.home / "work"
    commit(source, dict.fromkeys(("edited", "spared *", "gone", "mounted"), "one"))
    first = node.call(checkout.fetch, str(folder), str(source), "", "", "")
    assert node.call(checkout.compare, str(folder), "HEAD") == checkout.Comparison([], [])
    node.call(checkout.check_out, str(folder), first, [], [])

    commit(source, dict.fromkeys(("edited", "mounted", "was-file/a", "was-folder"), "two"))
    (folder / "was-folder").mkdir()
    for name in ("edited", "spared *", "mounted", "was-file", "was-folder/b", "untracked"):
        (folder / name).write_text("the node's")
    second = node.call(checkout.fetch, str(folder), str(source), "", "", "")
    differing = node.call(checkout.compare, str(folder), second).differing
    assert set(differing) == {"edited", "mounted", "was-file", "was-folder/b"}

    node.call(checkout.check_out, str(folder), second, ["spared *"], ["mounted"])
    assert {path.name: path.read_text() for path in folder.iterdir() if path.is_file()} == {
        **dict.fromkeys(("edited", "was-folder"), "two"),
        **dict.fromkeys(("spared *", "mounted", "untracked"), "the node's"),
    }
    with pytest.raises(MusterError, match="has no branch, tag or commit called --all"):
        node.call(checkout.fetch, str(folder), str(source), "--all", "", "")


def test_no_commit_writes_or_deletes_a_file_on_a_volume(agent, tmp_path):
    node, source, folder = agent.node, tmp_path / "source", agent.home / "work"
    (folder / "ckpt").mkdir(parents=True)
    (folder / "ckpt/model").write_text("trained")
    for number, names in enumerate([("ckpt/model", "ckpt/.gitkeep"), ("ckpt/other",), ("ckpt",), ()]):
        commit(source, dict.fromkeys(("train.py", *names), str(number)))
        fetched = node.call(checkout.fetch, str(folder), str(source), "", "", "")
        node.call(checkout.check_out, str(folder), fetched, [], [], ["ckpt"])
        assert {path.name: path.read_text() for path in folder.glob("ckpt/*")} == {"model": "trained"}
        assert (folder / "train.py").read_text() == str(number)
        assert (folder / ".git/HEAD").read_text().strip() == fetched
