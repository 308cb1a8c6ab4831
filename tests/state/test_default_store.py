"""One project has one default store, and its clusters outlive the checkout."""

import contextlib
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

import muster
from muster import MusterError
from muster.engine.api import planning
from muster.engine.plan import origins
from muster.engine.state import known_clusters, moving
from muster.engine.state.keys import create_keys, read_keys
from muster.engine.state.model import Applied, Origin
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from tests.support.lab import eventually, read_until
from tests.support.model import save_fields, state_after

SPEC = "resources: {cloud: local}\n"


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    done = subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def new_project(folder, marker=".git"):
    (folder / "a/b").mkdir(parents=True)
    (folder / "train.yaml").write_text(SPEC)
    if marker == ".git":
        git(folder, "init")
        git(folder, "add", ".")
        git(folder, "commit", "-m", str(folder))
    elif marker:
        (folder / marker).touch()
    return folder


def put_cluster(address, name="train", **fields):
    state = state_after({}, {})
    state = replace(state, site=replace(state.site, pins={"folder": str(Path.cwd() / "no-nodes")}))
    with Transaction(Store(str(address)), name, "apply") as transaction:
        create_keys(transaction)
        transaction.save(replace(state, name=name, spec=replace(state.spec, name=name), **fields))
    return Store(str(address))


def as_an_earlier_release_left_it():
    shutil.rmtree(known_clusters.home())


def plan_in(folder, spec, **options):
    with contextlib.chdir(folder):
        return muster.plan(muster.load(spec, name=options.pop("name", None)), **options)


def finds_cluster(folder, spec):
    return plan_in(folder, spec).clusters[0].basis is not None


def names_in(folder):
    with contextlib.chdir(folder):
        return [state.name for state in Store(None).states()]


def listed():
    return [(c.name, c.standing, c.store) for c in muster.status(all_stores=True).clusters]


@pytest.fixture
def project(here):
    return new_project(here / "project")


@pytest.mark.unit
@pytest.mark.parametrize("marker", [".git", "muster.toml", None])
def test_every_folder_of_a_project_has_the_same_store(here, marker):
    project = new_project(here / "project", marker)
    with contextlib.chdir(project / "a/b"):
        first = muster.plan(muster.load("../../train.yaml"))
        assert Store(first.state).real_location == str(project / ".muster")
    assert first.clusters[0].origin.file == "train.yaml"
    assert not (project / ".muster").exists() and not known_clusters.home().exists()

    put_cluster(project / ".muster")
    assert names_in(project / "a/b") == ["train"]
    assert finds_cluster(project / "a", "../train.yaml") and finds_cluster(here, "project/train.yaml")
    assert plan_in(here, "project/train.yaml", destroy=True).clusters[0].mode == "destroy"


@pytest.mark.unit
def test_worktrees_and_submodules_share_the_store_and_a_repository_inside_does_not(project, here):
    put_cluster(project / ".muster")
    git(project, "worktree", "add", here / "second")
    git(project, "submodule", "add", new_project(here / "library"), "vendor")
    assert names_in(here / "second") == names_in(project / "vendor") == ["train"]
    assert finds_cluster(here / "second", "train.yaml")
    assert names_in(new_project(project / "a/other")) == []


@pytest.mark.unit
def test_a_nodes_own_folder_in_the_home_is_no_store(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    (here / ".muster/0123abcd/node-0-g1-h0").mkdir(parents=True)
    git(here, "init")  # as for dotfiles
    monkeypatch.chdir(new_project(here / "sky_workdir", None))
    assert Store(None).real_location == str(here / "sky_workdir/.muster")


@pytest.mark.unit
def test_a_store_in_a_subfolder_is_found_from_everywhere(project):
    put_cluster(project / "a/b/.muster")
    as_an_earlier_release_left_it()
    assert names_in(project) == names_in(project / "a") == ["train"]
    assert finds_cluster(project, "train.yaml")


@pytest.mark.unit
def test_with_two_stores_each_is_still_reached_and_no_name_is_made_twice(project):
    put_cluster(project / "a/.muster")
    put_cluster(project / ".muster", "other")
    as_an_earlier_release_left_it()
    assert (names_in(project), names_in(project / "a/b")) == (["other"], ["train"])
    with pytest.raises(MusterError, match=r"already has a train, in a/\.muster"):
        plan_in(project, "train.yaml")
    with contextlib.chdir(project):
        assert [name for name, _, _ in listed()] == ["other", "train"]


@pytest.mark.unit
def test_a_store_outside_the_project_that_applied_its_spec_is_still_used(project, here):
    put_cluster(here / ".muster")
    as_an_earlier_release_left_it()
    assert finds_cluster(here, "project/train.yaml")
    with pytest.raises(MusterError, match=r"already has a train, in \.\./\.muster"):
        plan_in(project, "train.yaml")


@pytest.mark.unit
def test_with_no_root_a_store_below_that_applied_the_spec_is_named(here):
    project = new_project(here / "project", None)
    put_cluster(project / "a/.muster", origin=Origin("../train.yaml", "a", "train"))
    assert finds_cluster(project / "a", "../train.yaml")
    with pytest.raises(MusterError, match=r"already has a train, in a/\.muster"):
        plan_in(project, "train.yaml")


@pytest.mark.unit
def test_a_forgotten_state_flag_is_not_silent(project, here):
    with contextlib.chdir(project):
        put_cluster(here / "team")
    assert "A cluster of this name exists" in [said.summary for said in plan_in(project, "train.yaml").diagnostics]


@pytest.mark.unit
def test_no_second_cluster_after_the_checkout_is_cloned_anew_or_its_store_is_emptied(project, here):
    applied = Applied("someone", "2025-01-01T00:00:00Z", git(project, "rev-parse", "HEAD"))
    put_cluster(project / ".muster", applied=applied)
    git(here, "clone", project, "clone")
    (said,) = plan_in(here / "clone", "train.yaml").diagnostics
    assert said.summary == "A cluster of this name exists"

    shutil.rmtree(project / ".muster/clusters")
    with pytest.raises(MusterError, match="already has a train"):
        plan_in(project, "train.yaml")
    shutil.rmtree(project)
    with pytest.raises(MusterError, match="already has a train") as refused:
        plan_in(here / "clone", "train.yaml")
    *_, source, _, target = refused.value.diagnostics[0].fix.split()
    moving.move("train", Store(source), Store(str(here / "clone" / target)), lock_timeout=0)
    assert finds_cluster(here / "clone", "train.yaml")
    assert read_keys(Store(source), "train").client.public  # its safe copy again


@pytest.mark.unit
def test_a_clean_does_not_hide_that_the_cluster_has_moved(project, here):
    moving.move("train", put_cluster(project / ".muster"), Store(str(here / "team")), lock_timeout=0)
    git(project, "clean", "-xfd")
    with pytest.raises(MusterError, match=f"already has a train, in {here}/team"):
        plan_in(project, "train.yaml")


def test_a_cleaned_store_is_read_from_its_copy_and_comes_back_at_the_next_write(project, monkeypatch):
    monkeypatch.setenv("MUSTER_PASSPHRASE", "made-up")
    Store(str(project / ".muster")).initialise()
    store = put_cluster(project / ".muster")
    key = read_keys(store, "train").client.public
    git(project, "clean", "-xffd")
    assert finds_cluster(project, "train.yaml")
    assert not (project / ".muster").exists()
    kept = [known_clusters.home(), *known_clusters.home().rglob("*")]
    assert [path for path in kept if stat.S_IMODE(path.stat().st_mode) & 0o077] == []

    monkeypatch.setenv("MUSTER_PASSPHRASE", "another")
    with pytest.raises(MusterError, match="Wrong passphrase"):
        Transaction(store, "train", "apply")
    monkeypatch.setenv("MUSTER_PASSPHRASE", "made-up")
    Transaction(store, "train", "apply").close()
    as_an_earlier_release_left_it()
    assert read_keys(store, "train").client.public == key and git(project, "status", "--porcelain") == ""


@pytest.mark.unit
def test_the_list_follows_a_checkout_that_is_renamed_and_a_cluster_that_is_moved(project, here):
    put_cluster(project / ".muster")
    renamed = project.rename(here / "renamed")
    with contextlib.chdir(new_project(here / "unrelated")):
        assert listed() == [("train", "store_gone", str(project / ".muster"))]
        muster.status(state=renamed / ".muster")
        assert listed() == [("train", "stored", str(renamed / ".muster"))]
        moving.move("train", Store(str(renamed / ".muster")), Store(str(here / "team")), lock_timeout=0)
        assert listed() == [("train", "stored", str(here / "team"))]
    assert not project.exists()


@pytest.mark.unit
def test_a_copied_checkout_catches_up_before_it_writes(project, here):
    original = put_cluster(project / ".muster")
    copy = Store(str(shutil.copytree(project, here / "copy") / ".muster"))
    with Transaction(copy, "train", "apply") as transaction:
        save_fields(transaction, jobs_started=7)
        with pytest.raises(MusterError, match="Cluster is locked"):
            Transaction(original, "train", "apply")
    with Transaction(original, "train", "apply") as transaction:
        assert transaction.state.jobs_started == 7
    assert len(listed()) == 1


def destroy_from_another_home(store, state_home, monkeypatch):
    with monkeypatch.context() as other:
        other.setenv("XDG_STATE_HOME", str(state_home))
        with Transaction(store, "train", "destroy") as transaction:
            transaction.forget()


@pytest.mark.unit
def test_a_cluster_that_a_colleague_destroyed_leaves_the_list(project, here, monkeypatch):
    destroy_from_another_home(put_cluster(project / ".muster"), here / "colleague", monkeypatch)
    assert listed() == [] and list(known_clusters.home().iterdir()) == []


@pytest.mark.unit
@pytest.mark.parametrize("remote", ["team/first", ""])
def test_two_projects_that_share_a_store_do_not_take_over_each_others_cluster(project, here, remote):
    applied = Applied("someone", "2025-01-01T00:00:00Z", git(project, "rev-parse", "HEAD"))
    store = put_cluster(here / "team", project=remote, applied=applied)
    other = new_project(here / "other")
    git(other, "remote", "add", "origin", "https://example.invalid/team/second.git")
    with pytest.raises(MusterError, match="applied from another project"):
        plan_in(other, "train.yaml", state=store.address)
    with pytest.raises(MusterError, match="applied from another project"):
        origins.stored_names(other / "train.yaml", store)
    assert plan_in(other, "train.yaml", state=store.address, name="train").clusters[0].basis

    git(here, "clone", project, "fork")
    assert plan_in(here / "fork", "train.yaml", state=store.address).clusters[0].basis


@pytest.mark.slow
def test_a_cluster_outlives_a_cleaned_and_then_a_deleted_checkout(lab):
    lab.spec(run="echo ran")
    subfolder = lab.write("src/model.py", "").parent
    for words in (["init"], ["add", "."], ["commit", "-m", "First"]):
        lab.git(*words)
    lab.run("apply", "../train.yaml", "-y", cwd=subfolder)
    (node,) = lab.node_folders()
    assert (lab.project / ".muster/clusters/train/state.json").exists()

    lab.git("clean", "-xfd")
    assert not (lab.project / ".muster").exists()
    assert "No changes." in lab.apply().out and lab.node_folders() == [node]

    assert lab.run("ssh", "train", "--", "exit 7", cwd=subfolder, code=7).out == ""
    lab.run("cp", "src/model.py", "train:model.py")
    assert not list(Path(lab.env["TMPDIR"]).glob("muster-ssh-*")) and not (lab.root / "state/muster/ssh").exists()
    login = lab.start("ssh", "train", "--", "echo in; cat", stdin=subprocess.PIPE)
    read_until(login, "in")
    login.kill()
    eventually(lambda: not lab.client_processes())
    lab.finish(login, code=-signal.SIGKILL)
    assert not list(Path(lab.env["TMPDIR"]).glob("muster-ssh-*"))

    shutil.rmtree(lab.project)
    home = lab.root / "home"
    (cluster,) = lab.json("status", "--all", cwd=home)["clusters"]
    assert (cluster["standing"], cluster["nodes"][0]["power"]) == ("store_gone", "running")
    assert cluster["destroy_command"] in lab.run("status", "--all", cwd=home).out
    lab.run(*cluster["destroy_command"].split()[1:], "-y", cwd=home)
    assert not node.exists() and not lab.project.exists()
    assert list((lab.root / "state/muster/clusters").glob("*/")) == []


@pytest.mark.unit
def test_a_repeated_destroy_does_not_go_on_to_a_namesake_in_another_store(project, here):
    git(project, "worktree", "add", here / "second")
    applied = Applied("someone", "2025-01-01T00:00:00Z")
    other = put_cluster(project / "a/.muster", applied=applied)
    for folder in (here / "second", project / "b"):
        with Transaction(put_cluster(folder / ".muster", lineage=folder.name), "train", "destroy") as transaction:
            transaction.forget()
        with contextlib.chdir(folder), pytest.raises(MusterError, match=r"(?s)already destroyed.*a/\.muster"):
            planning.plan_stored(["train"], "destroy", None, refresh=False)

    with contextlib.chdir(project / "b"):
        assert planning.plan_stored(["train"], "destroy", other.address, refresh=False).changes
        with Transaction(other, "train", "apply") as transaction:
            save_fields(transaction, applied=replace(applied, at="2999-01-01T00:00:00Z"))
        assert planning.plan_stored(["train"], "destroy", None, refresh=False).changes


@pytest.mark.unit
def test_the_worktrees_of_a_bare_repository_share_a_store(project, here):
    git(here, "clone", "--bare", project, "bare.git")
    for name in ("one", "two"):
        git(here / "bare.git", "worktree", "add", here / name)
    with contextlib.chdir(here / "one"):
        put_cluster(Store(None).location)
    assert finds_cluster(here / "two", "train.yaml")


@pytest.mark.unit
def test_with_no_root_a_spec_that_was_applied_from_a_folder_beside_it_makes_no_second_cluster(here):
    project = new_project(here / "project", None)
    (here / "scripts").mkdir()
    with contextlib.chdir(here / "scripts"):
        first = muster.plan(muster.load("../project/train.yaml"))
        put_cluster(Store(first.state).location, origin=first.clusters[0].origin)
    with pytest.raises(MusterError, match=f"already has a train, in {here}/scripts/.muster"):
        plan_in(project, "train.yaml")
    assert not plan_in(new_project(here / "unrelated", None), "train.yaml").diagnostics


@pytest.mark.unit
def test_a_store_that_comes_back_learns_what_was_done_through_the_safe_copy(project, here):
    store = put_cluster(project / ".muster")
    project.rename(here / "unmounted")
    (lost,) = muster.status(all_stores=True).clusters
    with Transaction(Store(lost.destroy_command.split()[-1]), "train", "apply") as transaction:
        save_fields(transaction, jobs_started=7)
    (here / "unmounted").rename(project)
    with Transaction(store, "train", "apply") as transaction:
        assert transaction.state.jobs_started == 7


@pytest.mark.unit
def test_a_cluster_destroyed_from_another_home_does_not_come_back_with_a_clean(project, here, monkeypatch):
    destroy_from_another_home(put_cluster(project / ".muster"), here / "container", monkeypatch)
    with Transaction(put_cluster(project / ".muster", lineage="later"), "train", "destroy") as transaction:
        transaction.forget()
    git(project, "clean", "-xfd")
    assert names_in(project) == []


@pytest.mark.unit
def test_status_brings_a_safe_copy_up_to_what_another_home_has_written(project, here, monkeypatch):
    store = put_cluster(project / ".muster")
    with monkeypatch.context() as container:
        container.setenv("XDG_STATE_HOME", str(here / "container"))
        with Transaction(store, "train", "apply") as transaction:
            save_fields(transaction, jobs_started=7)
    muster.status(state=store.address)
    git(project, "clean", "-xfd")
    assert store.require("train").jobs_started == 7
