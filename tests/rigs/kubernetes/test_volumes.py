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
    assert "fsGroup" not in k.pods()["train-0"]["spec"]["securityContext"]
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


def test_a_volume_that_is_added_to_two_nodes_is_shared_and_no_workdir_hides_it(lab, k):
    k.restrict()
    lab.write("work/ckpt/.gitkeep", "")
    lab.write("work/train.sh", "rm -rf ckpt; mkdir -p ckpt; touch beside && mountpoint ckpt")
    lab.spec(resources=resources(), num_nodes=2, workdir="work")
    lab.apply()
    lab.edit(volumes={"ckpt": {"size": 1, "config": k.provide_volumes()}}, run="bash train.sh 2>/dev/null")
    applied = lab.apply("--allow-destroy")
    assert "Hidden by a volume" in applied.err
    assert applied.by_rank() == {rank: ["ckpt is a mountpoint"] for rank in range(2)}
    (claim,) = k.find("persistentvolumeclaims")
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert k.pods()["train-0"]["spec"]["securityContext"]["fsGroup"] == 1000


def test_a_declared_claim_that_was_never_bound_is_not_waited_for_again(lab, k):
    volume = {"name": "models", "size": 1, "config": {"storage_class_name": "wrong"}}
    lab.spec(resources=resources(), volumes={"/m": volume}, config={"kubernetes": {"provision_timeout": 1}})
    assert "unbound immediate PersistentVolumeClaims" in lab.apply(code=1).err
    lab.edit(volumes={"/m": volume | {"config": k.provide_volumes()}})
    assert "It holds nothing yet: `kubectl delete pvc models`." in lab.apply(code=1).err
