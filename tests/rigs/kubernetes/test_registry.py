"""Images from a registry on loopback, which only the rig's own node shares with the tests."""

import contextlib
import tarfile

import pytest

from tests.support import registry as registries
from tests.support.kubernetes.build import IMAGES, SYSTEM_PATH
from tests.support.kubernetes.namespace import resources

pytestmark = pytest.mark.rig


@pytest.fixture
def registry():
    with contextlib.closing(registries.Registry()) as registry:
        yield registry


def test_a_private_image_needs_its_pull_secret_and_runs_as_a_user_with_no_account(lab, k, registry, monkeypatch):
    with tarfile.open(IMAGES / "plain.tar") as plain:
        layer = plain.extractfile("layer.tar").read()
    monkeypatch.setattr(registries, "_base_layer", lambda: layer)
    image, registry.login = registry.publish("private", User="4321", Env=[f"PATH={SYSTEM_PATH}"]), "team:sesame"
    login = [f"--docker-server={registry.address}", "--docker-username=team", "--docker-password=sesame"]
    k("create", "secret", "docker-registry", "registry", *login)
    began = k.contents()

    lab.spec(resources=resources(image), num_nodes=2, run="echo $(ssh train-0 whoami) $UID $HOME $(</version)")
    said = lab.apply(code=1).err
    assert "The image cannot be pulled" in said and image in said and "imagePullSecrets" in said
    assert k.contents() == began

    lab.edit(config={"kubernetes": {"pod_config": {"spec": {"imagePullSecrets": [{"name": "registry"}]}}}})
    assert lab.apply().by_rank() == {rank: ["muster 4321 /.muster/home private"] for rank in range(2)}


def test_an_image_that_lacks_a_program_says_which(lab, k, registry):
    lab.spec(resources=resources(registry.publish("tiny")))
    assert "cannot be a node. The image has no gzip on its PATH." in lab.apply(code=1).err
    assert k.find("pods") == []
