"""A bucket that the nodes could not use is refused before any machine is made."""

import pytest

from tests.support.preflight import preflight_findings

GRANT, READ, WRITE = "storage.buckets.setIamPolicy", "storage.objects.list", "storage.objects.create"
ACCOUNT = {"service_account": "trainer@lab-project.iam.gserviceaccount.com"}
NAMED, SOURCE = {"name": "ckpt", "mode": "MOUNT_CACHED"}, {"source": "gs://ckpt"}


def add_bucket(gcp, *, lacking, is_public=False):
    gcp.add_bucket("ckpt", projectNumber="999")
    gcp.denied |= {("ckpt", permission) for permission in lacking}
    if is_public:
        gcp.policies["ckpt"]["bindings"].append({"role": "roles/storage.objectViewer", "members": ["allUsers"]})


@pytest.fixture
def preflight(lab, gcp, monkeypatch):
    """Returns the summaries of what it finds."""
    for name, value in lab.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(lab.project)

    def run(mount, resources, pins=()):
        gcp.spec(resources, file_mounts={"/ckpt": mount})
        return preflight_findings("gcp", pins)

    return run


def test_a_strangers_bucket_name_is_refused_and_nothing_is_made(lab, gcp):
    add_bucket(gcp, lacking=(GRANT, READ, WRITE))
    began = gcp.inventory()
    gcp.spec({"accelerators": "L4"}, file_mounts={"/ckpt": NAMED})
    assert "gs://ckpt exists, and is not yours" in lab.apply(code=1).err
    assert gcp.inventory() == began and lab.json("status")["clusters"] == []


@pytest.mark.parametrize(
    ("mount", "resources", "lacking", "is_public", "found"),
    [
        (NAMED, {}, (GRANT, WRITE), True, "error: The bucket name is taken"),
        (NAMED, ACCOUNT, (GRANT, READ, WRITE), False, "error: The bucket name is taken"),
        (NAMED, ACCOUNT, (GRANT,), True, "error: The bucket name is taken"),
        ("gs://ckpt/data", {}, (GRANT, READ, WRITE), False, "error: Cannot read the bucket"),
        (SOURCE, {}, (GRANT,), False, "error: Cannot read the bucket"),
        (SOURCE | {"mode": "MOUNT_CACHED"}, {}, (GRANT, WRITE), True, "error: Cannot write to the bucket"),
        (SOURCE, {}, (GRANT, WRITE), True, "warning: The bucket is read-only"),
        (SOURCE, ACCOUNT, (GRANT, READ, WRITE), False, "warning: Not checked"),
        ("gs://ckpt/data", {}, (GRANT, WRITE), True, None),
        (SOURCE | {"config": {"mount": {"read_only": True}}}, {}, (GRANT, WRITE), True, None),
        (NAMED, {}, (), False, None),
        (NAMED, ACCOUNT, (GRANT,), False, None),
    ],
)
def test_a_bucket_of_another_project_passes_only_if_the_nodes_can_use_it(
    gcp, preflight, mount, resources, lacking, is_public, found
):
    add_bucket(gcp, lacking=lacking, is_public=is_public)
    assert preflight(mount, resources) == ([found] if found else [])


def test_a_cluster_that_already_has_the_bucket_can_still_be_changed(gcp, preflight):
    add_bucket(gcp, lacking=(GRANT, READ, WRITE))
    assert preflight(NAMED, {}, pins={"bucket/ckpt": "closed"}) == ["warning: Not checked"]
