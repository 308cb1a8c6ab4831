"""Credential files stay here, and a cluster that was once sent one repeats nothing because of that."""

import subprocess

import pytest
from msgspec.structs import replace

from muster.engine.files.scanning import scan
from muster.engine.files.withheld_files import as_planned
from muster.engine.state.fingerprints import fingerprint
from muster.schemas.spec import ClusterSpec, Mount
from tests.support.model import manifest, plan_for, state_after
from tests.support.trees import lay_out, names, tree

pytestmark = pytest.mark.unit
ENV = "~/sky_workdir/.env"
KEY = "-----BEGIN PRIVATE KEY-----\nmarker\n"


@pytest.fixture(autouse=True)
def repository(here, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    subprocess.run(["git", "init", "-q"], check=True)


@pytest.mark.parametrize(
    "lists",
    [
        {".gitignore": ".env\n*.log\n"},
        {".gitignore": "/src/\n"},
        {".git/info/exclude": "src/.env\n*.log\n"},
        {"~/.config/git/ignore": ".env\n*.log\n"},
        {"~/.gitconfig": "[include]\npath = more", "~/more": '[core]\nexcludesFile = "~/my list"', "~/my list": ".env"},
        {"src/.gitignore": ".env\n*.log\n", "src/.skyignore": "data\n!*\n"},
    ],
)
def test_a_credential_that_git_would_ignore_is_withheld_and_other_files_go(here, lists):
    for name, text in lists.items():
        lay_out(here.home() if name.startswith("~") else here, {name.removeprefix("~/"): text})
    lay_out(here, {"src/.env": "A=marker", "src/a.log": ""})
    assert subprocess.run(["git", "check-ignore", "-q", "src/.env"], check=False).returncode == 0
    found = tree(workdir="src")
    assert names(found.entries) - {".gitignore", ".skyignore"} == {"a.log"}
    assert [(d.summary, d.detail.split()[0]) for d in found.diagnostics] == [("Credential files withheld", ".env:")]


def test_credentials_are_told_from_their_lookalikes(here):
    private = dict.fromkeys(
        [".env.local", "prod.env", ".netrc", "id_ed25519", ".aws/config", "secrets/db", "hf_token"],
        "x",
    )
    private |= {"tls.pem": KEY, "ml-0123456789ab.json": '{"type": "service_account"}', ".npmrc": "//r/:_authToken=x"}
    private |= {"config.local.yaml": "hub: hf_" + "marker" * 5}
    private |= {"a/secrets.yaml": "x", "my_keys.py": 'API_KEY = "marker-marker"'}
    plain = dict.fromkeys(
        [".env.example", "id_ed25519.pub", "tokenizer.json", "tokens.txt", "ca.pem", "env.py", "secrets/load.py"], "x"
    )
    plain |= {"special_tokens_map.json": '{"eos_token": "<|endoftext|>"}', "v/site-packages/test.pem": KEY}
    lay_out(here / "src", private | plain)
    lay_out(here, {".gitignore": "src/*\n"})
    found = tree(workdir="src")
    assert (names(found.manifest), names(found.withheld)) == (set(plain), set(private))


def test_one_that_git_tracks_or_does_not_ignore_goes_as_before(here):
    lay_out(
        here, {".gitignore": "*.env\n!b.env\n", "src/a.env": "", "src/b.env": "", "src/c.env": "", "src/.netrc": ""}
    )
    subprocess.run(["git", "add", "-f", "src/a.env"], check=True)
    assert names(tree(workdir="src").manifest) == {"a.env", "b.env", ".netrc"}


def test_the_spec_or_a_skyignore_may_name_one(here):
    lay_out(here, {".gitignore": "*\n", "src/.skyignore": "!.env\n!*.pem\n!*.json\n!sub/\n", "secrets/token": ""})
    lay_out(here / "src", dict.fromkeys([".env", "a.pem", ".netrc", "credentials.json", "sub/id_rsa"], KEY))
    found = tree(workdir="src", file_mounts={"~/.netrc": "src/.netrc", "/secrets": "secrets"})
    assert names(found.withheld) == {"credentials.json", "sub/id_rsa"}
    assert {ENV, "~/.netrc", "/secrets/token", "~/sky_workdir/a.pem"} <= found.manifest.keys()


@pytest.mark.parametrize("mount", [Mount(".", "~/ray", (), ignore_files=()), Mount(".", "s3://bucket/in", ())])
def test_a_ray_mount_and_a_buckets_source_withhold_them_too(here, monkeypatch, mount):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "oidc")
    lay_out(here, {".gitignore": ".env\n*.log", ".skyignore": "", ".env": "", "gha-creds-1.json": "", "oidc": ""})
    lay_out(here, {"a.log": ""})
    found = scan(ClusterSpec("train", (), "~", mounts=(mount,)), None)
    assert {path.rpartition("/")[2] for path in found.manifest} == {".gitignore", ".skyignore", "a.log"}


SPEC = {"workdir": ".", "setup": "a", "run": "b", "resources": {"cloud": "local"}}
ONCE_SENT = {"a.py": "1", ".env": "2", "gha-creds-old.json": "3"}


def planned(keys, files, state, **request):
    plan = plan_for(keys, files, state, withheld=frozenset({ENV}), **request)
    return plan, [change.type for change in plan.changes]


@pytest.mark.parametrize("more", [{}, {"detach": True}, {"watch": {"setup": [".env"], "run": ["*.json"]}}])
def test_a_cluster_that_was_sent_one_repeats_nothing(more):
    state = state_after(SPEC | more, ONCE_SENT, "running")
    plan, steps = planned(SPEC | more, {"a.py": "1"}, state)
    assert (steps, plan.held) == ([], ())
    assert planned(SPEC | more, {"a.py": "1"}, state, rerun=frozenset({"sync"}))[1] == ["sync"]
    assert "setup" not in planned(SPEC | more | {"run": "c"}, {"a.py": "1"}, state)[1]


def test_it_is_forgotten_once_an_edit_repeats_the_scripts_anyway():
    state = state_after(SPEC, ONCE_SENT)
    assert planned(SPEC, {"a.py": "2"}, state)[0].files == fingerprint(manifest({"a.py": "2"}))
    watching = SPEC | {"watch": {"setup": [".env"]}}
    assert planned(watching, {"a.py": "2"}, state_after(watching, ONCE_SENT))[1] == ["sync", "run"]


def test_a_plan_that_counted_one_still_fits_and_does_not_send_it(here):
    lay_out(here, {"src/.env": "A=marker", "src/a.py": ""})
    plan = replace(plan_for(SPEC, {}), files=fingerprint(tree(workdir="src").manifest))
    lay_out(here, {".gitignore": ".env"})
    found = as_planned(tree(workdir="src"), plan.spec, plan.files, None)
    assert fingerprint(found.manifest) == plan.files and names(found.for_nodes) == {"a.py"}
