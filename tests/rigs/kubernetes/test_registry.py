"""Images from a registry on loopback, which only the rig's own node shares with the tests."""

import contextlib
import tarfile
import threading

import pytest

from tests.support import registry as registries
from tests.support.kubernetes.build import IMAGES, SYSTEM_PATH
from tests.support.kubernetes.namespace import resources

pytestmark = pytest.mark.rig
WITH_SECRET = {"kubernetes": {"pod_config": {"spec": {"imagePullSecrets": [{"name": "registry"}]}}}}


@pytest.fixture
def registry():
    with contextlib.closing(registries.Registry()) as registry:
        yield registry


@pytest.fixture
def private_image(registry, monkeypatch):
    with tarfile.open(IMAGES / "plain.tar") as plain:
        layer = plain.extractfile("layer.tar").read()
    monkeypatch.setattr(registries, "_base_layer", lambda: layer)
    registry.login = "team:sesame"
    return registry.publish("private", User="4321", Env=[f"PATH={SYSTEM_PATH}"])


def make_secret(k, registry, password):
    login = [f"--docker-server={registry.address}", "--docker-username=team", f"--docker-password={password}"]
    k("create", "secret", "docker-registry", "registry", *login)


def test_a_private_image_with_no_pull_secret_or_a_wrong_one_leaves_nothing(lab, k, registry, private_image):
    make_secret(k, registry, "wrong")
    began = k.contents()

    lab.spec(resources=resources(private_image), num_nodes=2, run="true")
    said = lab.apply(code=1).err
    assert "The image cannot be pulled" in said and private_image in said and "imagePullSecrets" in said
    assert k.contents() == began

    lab.edit(config=WITH_SECRET)
    said = lab.apply(code=1).err
    assert "The image cannot be pulled" in said and "its login in the secret registry" in said
    assert k.contents() == began


def test_a_private_image_runs_as_a_user_with_no_account_though_the_first_pull_lacked_its_secret(
    lab, k, registry, private_image, monkeypatch
):
    """A busy kubelet misses the secret by chance. Here it is made only once the first pull has begun."""
    answer, making = registry.answer, threading.Lock()

    def answer_with_secret_made(*request):
        if making.acquire(blocking=False):
            make_secret(k, registry, "sesame")
        return answer(*request)

    monkeypatch.setattr(registry, "answer", answer_with_secret_made)
    script = "echo $(ssh train-0 whoami) $UID $HOME $(</version)"
    lab.spec(resources=resources(private_image), num_nodes=2, config=WITH_SECRET, run=script)
    assert lab.apply().by_rank() == {rank: ["muster 4321 /.muster/home private"] for rank in range(2)}
    assert "401 Unauthorized" in k("get", "events")


def test_an_image_that_lacks_a_program_says_which(lab, k, registry):
    lab.spec(resources=resources(registry.publish("tiny")))
    assert "cannot be a node. The image has no gzip on its PATH." in lab.apply(code=1).err
    assert k.find("pods") == []
