"""`stores`, and what each cloud's plan makes of their buckets."""

import pytest

import muster
from muster.engine.steps.mount import buckets_fingerprint
from muster.schemas.spec import ObjectStore
from tests.support.specs import diagnostics_of, spec_of

pytestmark = pytest.mark.unit
LAB = 'stores: {lab: {endpoint: "https://s3.example.com"}}\n'


def test_a_spec_takes_the_stores_that_it_uses_and_its_own_win(here):
    (here / "muster.toml").write_text("""
        [stores]
        lab = {endpoint = "https://old.example.com"}
        r2 = {endpoint = "https://r2.example.com/", secret_key = "TEAM_KEY"}
        unused = {endpoint = "https://unused.example.com"}
    """)
    spec = spec_of(f"{LAB}file_mounts: {{/a: {{name: one, store: R2}}}}\nartifacts: {{out: 'lab://two/x'}}")
    assert [bucket.service for bucket in spec.buckets] == [
        ObjectStore("https://r2.example.com", None, "R2_ACCESS_KEY_ID", "TEAM_KEY"),
        ObjectStore("https://s3.example.com", None, "LAB_ACCESS_KEY_ID", "LAB_SECRET_ACCESS_KEY"),
    ]
    assert (len(spec.store_secrets), spec.secrets) == (4, ())


def test_keys_for_s3_are_used_only_where_nodes_have_no_role(here):
    mounts = "file_mounts: {/a: {source: 's3://data'}}"
    plain, keyed = spec_of(mounts), spec_of(f"stores: {{s3: {{}}}}\n{mounts}")
    assert keyed.in_store("s3") == plain.in_store("s3")
    assert keyed.in_store("gs").store_secrets == ["S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY"]
    assert buckets_fingerprint(plain, {}) == "43b2b9e0beaba643e96abe908cff6db4"  # as before there were stores


@pytest.mark.parametrize("cloud", ["aws", "gcp", "local", "kubernetes"])
def test_every_cloud_plans_a_stores_bucket_with_no_role_and_shows_where_the_keys_go(here, cloud):
    spec_of(f"{LAB}resources: {{cloud: {cloud}}}\nfile_mounts: {{/a: {{name: data, store: lab, mode: COPY}}}}")
    (cluster,) = muster.plan_paths("train.yaml", state="store").clusters
    assert not {"role", "bucket"} & {change.type for change in cluster.changes}
    shown = "COPY lab://data at https://s3.example.com, with LAB_ACCESS_KEY_ID, LAB_SECRET_ACCESS_KEY"
    assert cluster.change("mount").after == {"/a": shown}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file_mounts: {/a: 'r2://data'}", "ACCOUNT_ID.r2.cloudflarestorage.com"),
        ("file_mounts: {/a: {name: data, store: nebius}}", "export NEBIUS_ACCESS_KEY_ID"),
        ("file_mounts: {/a: {name: data, store: azure}}", "Not supported"),
        (f"{LAB}artifacts: {{out: 'labs://data'}}", 'Did you mean "lab"'),
        ("stores: {lab: {}}\nfile_mounts: {/a: 'lab://data'}", "needs an endpoint"),
        ("stores: {My_Lab: {endpoint: 'https://a.example.com'}}", "cannot name a store"),
        ("stores: {lab: {endpoint: 'https://me:hunter2@a.example.com'}}", "with no credentials"),
        ("stores: {s3: {secret_key: hunter2}}", "must name a secret"),
        ("stores: {s3: {access_key: HUNTER2HUNTER2HUNTER2}}", "must name a secret"),
        ("stores: {s3: {secret_key: MUSTER_PASSPHRASE}}", "Forbidden secret"),
        ("stores: {s3: {public: true, access_key: KEY}}", "Conflicting keys"),
        ("stores: {s3: {access_key: ID}}\nenvs: {ID: hunter2}\nfile_mounts: {/a: 's3://data'}", "given as an env"),
        (f"{LAB}file_mounts: {{/a: {{name: data, store: lab, persistent: false}}}}", "never deletes"),
    ],
)
def test_a_mistake_gets_one_located_message_that_repeats_no_key(here, text, expected):
    (found,) = diagnostics_of(text)
    said = f"{found.summary} {found.detail} {found.fix}"
    assert expected in said and found.line and "hunter2" not in said.lower()
