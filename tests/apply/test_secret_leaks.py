"""A marker is planted wherever a credential can come from, and looked for wherever one could end up."""

import re

import pytest

from muster.engine.files import snapshots
from muster.engine.state.keys import read_keys
from muster.engine.state.store import Store
from tests.support.lab import command_line, eventually

pytestmark = pytest.mark.slow
FOR_THE_JOB = {"flag", "envfile", "literal", "url", "typed", "listed"}
RUN = """
set -x
: "$HF_TOKEN" "$AWS_SECRET_ACCESS_KEY" "$WANDB_API_KEY" "$DATABASE_URL" "$QUOTED" 'TYPED'
set +x
export -p | grep -E 'TOKEN|KEY|URL|QUOTED'
printf '%q\\n' "$QUOTED"; printf %s "$HF_TOKEN" | base64
printf '%s\\n' "$HF_TOKEN" "$AWS_SECRET_ACCESS_KEY" "$WANDB_API_KEY" "$DATABASE_URL" "$QUOTED" 'TYPED' >> ~/given
echo "train $DB_PASSWORD $MAX_TOKENS"
exec sleep 999
"""


def marker(place):
    return f"MARKER0{place}0MARKER0123456789"


def places_in(content):
    return {place.decode() for place in re.findall(rb"MARKER0([a-z]+)0MARKER", content)}


def places_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {place for path in files for place in places_in(path.read_bytes())}


def plant(lab):
    lab.write(".gitignore", ".env\n")
    lab.write("ml/train.py", "")
    lab.git("init")
    lab.git("add", ".")
    lab.git("commit", "-m", "Train")
    lab.git("remote", "add", "origin", f"https://x-access-token:{marker('remote')}@git.example.invalid/acme/ml.git")
    lab.git("config", "http.https://git.example.invalid/.extraheader", f"AUTHORIZATION: basic {marker('header')}")
    lab.write("gha-creds-1.json", marker("ci"))
    lab.write(".env", f"AWS_SECRET_ACCESS_KEY={marker('envfile')}\nMAX_TOKENS=512\n")
    lab.write("ml/.env", f"TOKEN={marker('ignored')}")
    lab.write("../home/.config/git/ignore", ".netrc\n")
    lab.write(".netrc", f"password {marker('global')}")
    lab.write("data/.gitignore", "secrets.env\n")
    lab.write("data/.skyignore", "large\n")
    lab.write("data/secrets.env", f"TOKEN={marker('beside')}")
    envs = {"HF_TOKEN": None, "WANDB_API_KEY": marker("literal"), "DB_PASSWORD": "train"}
    envs["DATABASE_URL"] = f"postgres://app:{marker('url')}@db.example.invalid/runs"
    keys = {"workdir": ".", "file_mounts": {"~/ml": "ml", "~/data": "data"}, "envs": envs, "secrets": ["QUOTED"]}
    keys["ready"] = [{"command": f"[[ ghp_{marker('typed')} == ghp_* ]]", "timeout": 60}]
    lab.spec(**keys, detach=True, setup="echo $HF_TOKEN", run=RUN.replace("TYPED", f"ghp_{marker('typed')}"))


def test_no_marker_reaches_the_output_or_the_store_and_the_nodes_have_only_the_jobs(lab):
    plant(lab)
    lab.env["MUSTER_STATE"] = str(store := lab.root / "store")
    exported = {"HF_TOKEN": marker("flag"), "QUOTED": f"""it's "$5" {marker("listed")}"""}
    flags, said = ("--env", f"HF_TOKEN={marker('flag')}", "--env-file", ".env"), []

    def run(*words, **options):
        said.append(lab.run(*words, **options).all)
        return said[-1]

    run("plan", "train.yaml", *flags)
    run("plan", "train.yaml", *flags, "--format", "markdown", "--out", saved := lab.root / "saved")
    run("show", saved, "--format", "json")
    run("apply", saved, env=exported)
    lab.sleepers(1)
    assert places_in(" ".join(map(command_line, lab.node_processes())).encode()) == set()
    assert "train train 512" in run("logs", "train")
    assert "***" in run("exec", "train", "--", "printenv", "HF_TOKEN")
    given = lab.home(0) / "given"
    assert places_in(first := given.read_bytes()) == FOR_THE_JOB
    assert places_under(lab.node(0).root) == FOR_THE_JOB

    (lab.project / "train.yaml").unlink()
    (lab.project / ".env").unlink()
    run("stop", "train", "-y")
    run("start", "train", "-y", env={"QUOTED": exported["QUOTED"], "AWS_SECRET_ACCESS_KEY": marker("own")})
    eventually(lambda: len(given.read_bytes().splitlines()) == 12)
    assert given.read_bytes() == first * 2

    opened, unpacked = Store(str(store)), lab.root / "unpacked"
    unpacked.mkdir()
    tree = snapshots.restore(opened, opened.require("train"), read_keys(opened, "train"), unpacked)
    assert {"~/ml/train.py", "~/sky_workdir/.git/config"} <= tree.entries.keys()
    assert places_under(unpacked) | places_under(store) == set()
    run("state", "pull", "train")
    run("destroy", "train", "-y")
    assert places_under(store) | places_under(lab.root / "state") | places_under(lab.root / "tmp") == set()
    assert places_in("\n".join(said).encode() + saved.read_bytes()) == set()
