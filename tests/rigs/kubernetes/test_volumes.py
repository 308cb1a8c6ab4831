"""A cluster's own volume, a declared one and an adopted one, on real claims."""

import pytest
import yaml

from tests.support.kubernetes.namespace import resources

pytestmark = pytest.mark.rig


def claims(k):
    return {claim["metadata"]["name"]: claim["metadata"] for claim in k.find("persistentvolumeclaims")}


def test_only_the_clusters_own_volume_is_ever_deleted_and_only_with_consent(lab, k):
    k.make_claim("theirs")
    k.make_claim("datasets-1a2b3c", **{"skypilot-name": "datasets"})
    config = k.provide_volumes(3)
    declared = {"name": "models", "type": "k8s-pvc", "infra": "k8s/Team/GPUs", "size": "2Gi", "config": config}
    lab.write("models.yaml", yaml.safe_dump(declared))
    named = {"~/models": "models", "/theirs": {"name": "theirs", "sub_path": "runs/a"}, "/datasets": "datasets"}
    volumes = named | {"/scratch": {"size": 1, "config": config}, "/more": {"size": 1, "config": config}}
    paths = "~/models /theirs /datasets /scratch"
    lab.spec(
        resources=resources(), volumes=volumes, run=f"for at in {paths}; do echo x >>$at/file; wc -l <$at/file; done"
    )
    assert lab.apply().by_rank() == {0: ["1"] * 4}
    before = claims(k)
    assert len(before) == 5 and "labels" not in before["theirs"]

    del volumes["/more"]
    lab.edit(volumes=volumes)
    assert "This would lose a disk\n  train.volume[/more], train.node[0]." in lab.apply(code=1).err
    assert lab.apply("--allow-destroy").by_rank() == {0: ["2"] * 4}
    assert len(claims(k)) == 4

    lab.run("destroy", "train", "-y")
    assert claims(k) == {name: before[name] for name in ("models", "theirs", "datasets-1a2b3c")}
    lab.spec(resources=resources(), volumes={"/m": "models", "/t": "theirs"}, run="cat /m/file /t/runs/a/file")
    assert lab.apply().by_rank() == {0: ["x"] * 4}
