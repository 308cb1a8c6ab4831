"""Volumes on local nodes."""


def test_a_volume_outlives_its_node_and_a_named_one_its_cluster(lab):
    volumes = {"/own": {"size": 1}, "~/named": "models"}
    lab.spec(volumes=volumes, run="echo x | tee -a /own/file ~/named/file >/dev/null; cat /own/file ~/named/file")
    assert lab.apply().by_rank() == {0: ["x"] * 2}
    assert lab.apply("--replace", "node[0]", "--allow-destroy").by_rank() == {0: ["x"] * 4}
    lab.edit(volumes={"~/named": "models"})
    assert "This would lose a disk\n  train.volume[/own]." in lab.apply(code=1).err
    lab.run("destroy", "train", "-y")
    (left,) = lab.root.glob("state/muster/local-volumes/**/file")
    assert (left.parent.name, left.read_text()) == ("models", "x\nx\n")


def test_a_repositorys_own_folder_does_not_take_a_volumes_place(lab):
    lab.write("repository/ckpt/.gitkeep", "")
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "first"], ["clone", "-q", "--bare", ".", "../bare"]):
        lab.git(*words, cwd=lab.project / "repository")
    lab.spec(
        file_mounts={"/bare": "bare"}, workdir={"url": "/bare"}, volumes={"ckpt": "models"}, run="touch ckpt/model"
    )
    lab.apply()
    assert [file.name for file in lab.root.glob("state/muster/local-volumes/named/models/*")] == ["model"]
