"""Own hosts that were purged while they were out of reach can still be cleaned."""


def test_a_purged_host_is_left_once_it_answers_again(lab, own):
    own.add("a")
    before = own.disk("a")
    lab.spec(resources={"cloud": "ssh"}, hosts=["a"], setup="true")
    lab.apply()
    own.key.rename(own.folder / "away")
    said = lab.run("destroy", "train", "-y", "--purge").err
    assert own.disk("a") != before and lab.json("status")["clusters"] == []

    (own.folder / "away").rename(own.key)
    command = said.partition("To destroy it later: muster ")[2].splitlines()[0]
    lab.run(*command.split(), "-y")
    assert own.disk("a") == before and lab.json("status", "--all")["clusters"] == []
