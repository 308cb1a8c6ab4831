"""Pulumi's checkpoint is spoilt by a power cut, or overwritten by a holder that has lost the lock."""

import os
import shutil

import pytest

from muster.stacks.pulumi.checkpoint import decode_checkpoint, flush_checkpoint


@pytest.mark.slow
def test_a_stale_damaged_or_lost_checkpoint_neither_leaks_nor_replaces_a_machine(lab):
    folder = lab.project / ".muster/clusters/train/pulumi/.pulumi"
    checkpoint = folder / "stacks/muster/cluster.json"
    lab.env["MUSTER_STATE"] = str(lab.project / ".muster")
    lab.spec(setup="echo once >> ~/kept")
    lab.apply()
    with_one_node = checkpoint.read_bytes()
    lab.edit(num_nodes=2)
    lab.apply()
    nodes = lab.node_folders()
    assert decode_checkpoint(checkpoint.read_bytes()).salt == decode_checkpoint(with_one_node).salt != ""

    checkpoint.write_bytes(with_one_node)
    lab.run("stop", "train", "-y")
    assert [node["power"] for node in lab.status()["nodes"]] == ["stopped"] * 2

    for file in (checkpoint, folder / "meta.yaml"):
        file.write_bytes(b"")
    lab.run("start", "train", "-y")
    assert lab.node_folders() == nodes
    assert [(lab.home(rank) / "kept").read_text() for rank in range(2)] == ["once\n"] * 2

    checkpoint.write_bytes(b"\0" * 100)
    shutil.rmtree(folder / "history")
    lab.edit(num_nodes=3)
    assert "Pulumi's checkpoint is lost" in lab.apply(code=1).err
    assert lab.node_folders() == nodes
    lab.run("destroy", "train", "-y")
    assert lab.node_folders() == []


def test_a_flush_reaches_each_file_and_the_folders_that_name_it(tmp_path, monkeypatch):
    flushed = set()
    folder = tmp_path / "pulumi"
    (folder / "stacks").mkdir(parents=True)
    (folder / "stacks/cluster.json").write_text("{}")
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    flush_checkpoint(folder)
    assert flushed >= {(folder / name).stat().st_ino for name in ("", "stacks", "stacks/cluster.json")}
