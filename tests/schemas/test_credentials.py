"""What is taken for a credential, and that no plan holds one."""

from pathlib import Path

import pytest
import yaml

import muster
from muster.engine.api import reporting, reports
from muster.engine.apply.secrets import for_masking, secret_values
from muster.engine.plan import review, saved
from muster.schemas.credentials import credential_names, credential_spans
from muster.schemas.placeholders import placeholder_name, with_placeholders, with_values

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("here")]
MARKER = "marker0123456789marker0123456789ab"
HF = f"hf_{MARKER}"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{MARKER}\n{MARKER}==\n-----END RSA PRIVATE KEY-----\n"


def plan_of(keys, **overrides):
    Path("train.yaml").write_text(yaml.safe_dump({"resources": {"cloud": "aws"}, "run": "true"} | keys))
    return muster.plan(muster.load("train.yaml", **overrides))


def saved_again(plan):
    saved.write_plan(plan, Path("saved"))
    assert MARKER not in Path("saved").read_text() + reports.to_json(reporting.plan_report(plan)) + repr(plan)
    return saved.read_plan(Path("saved"))


def values_for(plan):
    return secret_values(plan.clusters[0], Path("train.yaml"), plan.given_secrets.get("train", {}))


@pytest.mark.parametrize(
    "line",
    [
        *("HF_TOKEN=hf_a", "AWS_SECRET_ACCESS_KEY=/Abc/def0123456789ABCDEF0123456789abcdef", "WANDB_API_KEY=abcdef"),
        *("PGPASSWORD=tiger", "DB_PASS=1234", "DB_PASSWORD_PROD=a/b", "openaiApiKey=abc", "client_secret=a b c"),
        *("GH_PAT=abc", "API_KEY_2=abc", f"HF_TOKEN_WRITE={MARKER}", f"ACME_KEY={MARKER}", "AWS_ACCESS_KEY_ID=abc"),
        *(f"MODEL={HF}", f"X=ghp_{MARKER}", "X=AKIAMARKERMARKER0123", f"DEPLOY={PEM}", f"HEADER=Bearer {MARKER}"),
        *("DATABASE_URL=postgres://app:s3cr%40t@db/x", "CACHE=redis://:made-up@db", f"ARGS=--lr 1 --api-key {MARKER}"),
        *("INDEX=https://me:a$b#c(d@host/simple", f"STORE=AccountName=a;AccountKey={MARKER}==;Suffix=b"),
        *(f'CONFIG={{"api_key": "{MARKER}"}}', f'DOCKER_AUTH_CONFIG={{"auths":{{"r":{{"auth":"{MARKER}=="}}}}}}'),
        *("ACME_KEY=01234567-89ab-cdef-0123-456789abcdef", "DB_PASS_PROD=tiger", "JUPYTER_TOKEN=abc123"),
    ],
)
def test_a_credential_is_known_by_its_name_or_its_form(line):
    name, _, value = line.partition("=")
    assert credential_names({name: value}) == {name}


@pytest.mark.parametrize(
    "line",
    [
        *("MAX_TOKENS=512", "TOKENIZERS_PARALLELISM=false", "USE_AUTH_TOKEN=true", "HF_TOKEN=", "TOKEN=3"),
        *("HF_TOKEN=<your token>", "API_KEY=EMPTY", "PAD_TOKEN=[PAD]", "EOS_TOKEN=eot", "TOKENIZER=org/model-7b"),
        *("GOOGLE_APPLICATION_CREDENTIALS=/keys/sa.json", "SSH_KEY=~/.ssh/id_rsa", "DEPLOY_KEY=keys/deploy"),
        *("HF_TOKEN_PATH=token", "SECRET_NAME=prod", "TEXT_KEY=content", "S3_KEY=runs/0123456789abcdef", "PWD=a"),
        *("RAY_AUTH_MODE=token", "TOKEN_BUDGET=10B", "KEYFRAMES=abc", "PASS_AT_K=5", "KMS_KEY_ID=0123456789abcdef"),
        *("COMMIT=" + "0123456789abcdef" * 2, "URL=http://host:8080/a@b", "REPO=git@host:a/b", "TASK=sk-learn-run"),
        *("ARGS=--max-tokens 100000000 --pad_token=endoftext", "HF_TOKEN=${HF_TOKEN}", "NUM_PASSES=two"),
        *("API_KEY=your-key-here", "HF_TOKEN=REPLACE_ME"),
        *("UNIQUE_TOKEN=sks", "LABEL_TOKEN=[ANS]", "TRAIN_TOKEN=10B", "TOTAL_TOKEN=10000000000", "USE_AUTH=basic"),
        *("DATA_KEY=imagenet2012val", "CKPT_KEY=runs/20240101T120000/last.pt", "N_PASS=3", "EVAL_PASS_AT_K=1,5,10"),
        *("IMAGE=docker://ubuntu:22.04@sha256:0123", 'CONFIG={"stop_token": "endofturn2024x", "text_key": "caption"}'),
    ],
)
def test_a_lookalike_stays_plain(line):
    name, _, value = line.partition("=")
    assert credential_names({name: value}) == set()


def test_a_copy_of_a_credential_is_one_too_unless_it_is_a_word():
    envs = {"A_TOKEN": MARKER, "COPY": f"a/{MARKER}", "DB_PASSWORD": "my-project", "PROJECT": "my-project"}
    assert credential_names(envs) == {"A_TOKEN", "COPY", "DB_PASSWORD"}


@pytest.mark.parametrize(
    "script",
    [
        *(f"hf auth login --token '{HF}'", f"export WANDB_API_KEY={MARKER}; go", f"cat <<'E'\n{PEM}E"),
        *(
            f"pip install git+https://me:{MARKER}@host/a",
            f'echo "${{T:-{HF}}}"',
            f'curl "https://a/b?token={MARKER}&c"',
        ),
    ],
)
def test_a_placeholder_stands_for_a_credential_in_a_script_and_for_nothing_else(script):
    found = {}
    hidden = with_placeholders(script, found)
    assert MARKER not in hidden and with_placeholders(hidden, {}) == hidden
    assert with_values(hidden, found.values()) == script
    assert not any(character in value for value in found.values() for character in "'\";&$")


@pytest.mark.parametrize(
    "script",
    [
        *("login --token $HF_TOKEN", "TOKEN=$(cat file)", "f(token=args.hf_token, api_key=api_key)"),
        *("pip install hf_transfer", "git clone https://me:${PASSWORD}@host/a", "psql postgres://postgres:postgres@db"),
    ],
)
def test_a_script_that_only_names_a_credential_stays_as_it_is(script):
    assert credential_spans(script) == []


def test_a_saved_plan_finds_each_value_where_the_plan_did(monkeypatch):
    Path("my.env").write_text(f"FILE_TOKEN=file-{MARKER}\nCOPY=a ${{FILE_TOKEN}}\nMAX_TOKENS=512\n")
    written = {"SPEC_TOKEN": f"spec-{MARKER}", "FLAG_TOKEN": "overridden", "FILE_TOKEN": None}
    plan = plan_of({"envs": written}, envs={"FLAG_TOKEN": f"flag-{MARKER}"}, env_file="my.env")
    wanted = {f"{source.upper()}_TOKEN": f"{source}-{MARKER}" for source in ("spec", "flag", "file")}
    wanted["COPY"] = f"a file-{MARKER}"
    assert plan.clusters[0].spec.envs == {"COPY": f"${{{placeholder_name('a ***')}}}", "MAX_TOKENS": "512"}
    for name in ("SPEC_TOKEN", "FILE_TOKEN"):
        monkeypatch.setenv(name, "the caller's own")
    monkeypatch.delenv("FLAG_TOKEN", raising=False)
    assert values_for(plan) == wanted
    with pytest.raises(muster.MusterError, match="needs FLAG_TOKEN"):
        values_for(saved_again(plan))
    monkeypatch.setenv("FLAG_TOKEN", wanted["FLAG_TOKEN"])
    assert values_for(saved_again(plan)) == wanted


def test_musters_own_login_never_stands_in_for_a_jobs_key(monkeypatch):
    Path("my.env").write_text(f"AWS_SECRET_ACCESS_KEY={MARKER}\n")
    plan = saved_again(plan_of({}, env_file="my.env"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "an administrator's")
    assert values_for(plan) == {"AWS_SECRET_ACCESS_KEY": MARKER}
    Path("my.env").unlink()
    with pytest.raises(muster.MusterError, match="its own login"):
        values_for(plan)


def test_a_review_holds_when_the_value_comes_from_elsewhere():
    reviewed = saved_again(plan_of({"envs": {"HF_TOKEN": HF}}))
    assert review.as_reviewed(plan_of({"envs": {"HF_TOKEN": None}}, envs={"HF_TOKEN": "rotated"}), reviewed).changes


def test_a_probe_and_a_check_hold_names_and_a_path_is_refused():
    headers = {"Authorization": "Bearer $AUTH_TOKEN", "X-Api-Key": "made-up-key"}
    keys = {"envs": {"AUTH_TOKEN": MARKER}, "ready": [{"command": f"check {HF}"}]}
    plan = saved_again(plan_of(keys | {"service": {"ports": 80, "readiness_probe": {"path": "/", "headers": headers}}}))
    assert plan.clusters[0].spec.probe.headers["Authorization"] == "Bearer ${AUTH_TOKEN}"
    assert sorted(values_for(plan).values()) == [HF, "made-up-key", MARKER]
    with pytest.raises(muster.MusterError, match="Secret in a path"):
        plan_of(keys | {"file_mounts": {"/data/$AUTH_TOKEN": "."}})


def test_a_ray_file_is_treated_alike():
    docker = {"image": "ray", "container_name": "ray", "run_options": [f"-e WANDB_API_KEY={MARKER}"]}
    keys = {"cluster_name": "train", "provider": {"type": "aws", "region": "us-east-1"}, "docker": docker}
    keys |= {"envs": {"DB_PASSWORD": f"db-{MARKER}"}, "setup_commands": [f"login {HF}"]}
    Path("train.yaml").write_text(yaml.safe_dump(keys))
    plan = saved_again(muster.plan(muster.load("train.yaml")))
    assert sorted(values_for(plan).values()) == [f"db-{MARKER}", HF, MARKER]


def test_a_token_that_has_left_the_spec_is_not_made_up():
    plan = saved_again(plan_of({"run": f"login {HF}"}))
    assert plan_of({"run": f"login {HF}2"}).clusters[0].change("run").inputs != plan.clusters[0].change("run").inputs
    with pytest.raises(muster.MusterError, match=r"typed into train\.yaml"):
        values_for(plan)


def test_a_common_word_is_masked_only_after_its_name():
    plan = plan_of({"envs": {"DB_PASSWORD": "train", "HF_TOKEN": HF}, "secrets": {"LISTED": "step"}})
    masked = for_masking(plan.clusters[0].spec, values_for(plan))
    assert masked == {"DB_PASSWORD": "DB_PASSWORD=train", "HF_TOKEN": HF, "LISTED": "step"}


@pytest.mark.parametrize(
    "keys",
    [{"envs": f"PASSWORD {MARKER}"}, {"envs": {"A_TOKEN": f"{MARKER}\0"}}, {HF: 1}, {"num_nodes": f"TOKEN={MARKER}"}],
)
def test_a_diagnostic_quotes_no_credential(keys):
    with pytest.raises(muster.MusterError) as refusal:
        plan_of(keys)
    assert not any(MARKER in each.detail + each.fix for each in refusal.value.diagnostics)


def test_an_env_file_does_not_copy_a_credential_to_a_plain_name(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", MARKER)
    Path("my.env").write_text("LOGIN=me/${DB_PASSWORD}\n")
    with pytest.raises(muster.MusterError, match="LOGIN would hold DB_PASSWORD"):
        plan_of({}, env_file="my.env")
