"""Timeouts in envs, and values that look as if a shell would expand them."""

import json
import subprocess

import pytest
from msgspec.structs import replace

from muster import MusterError
from muster.schemas.spec import TIMEOUTS
from tests.support.specs import diagnostics_of, spec_of

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("here")]
RAY = "cluster_name: train\nprovider: {type: aws, region: us-east-1}\n"


def with_env(name, value):
    return f"run: 'true'\nenvs:\n  OTHER: other\n  {name}: {json.dumps(value)}\n"


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), ("0", 0), ("10m", 600), ("10M", 600), ("1h30m", 5400), ("1.5 h", 5400), ("500ms", 1), ("2d", 172800)],
)
def test_a_timeout_is_a_duration_as_in_a_readiness_check(typed, seconds):
    spec = spec_of(f"envs: {{MUSTER_SSH_TIMEOUT: {typed}}}\nready: [{{tcp: 22, interval: {typed}}}]")
    assert spec.seconds("MUSTER_SSH_TIMEOUT", 7) == seconds == pytest.approx(spec.ready[0].interval, abs=0.5)


@pytest.mark.parametrize("typed", ["ten", "10 minutes", "-5", "1e3", "10x", "1,5", "m", "1:30", "true", "٣"])
def test_what_is_no_duration_in_a_readiness_check_is_none_in_a_timeout(typed):
    problems = diagnostics_of(f"envs:\n  MUSTER_SSH_TIMEOUT: {typed}\nready:\n- tcp: 22\n  interval: {typed}\n")
    assert [(problem.severity, problem.line) for problem in problems] == [("error", 2), ("error", 5)]


@pytest.mark.parametrize("name", TIMEOUTS)
def test_each_timeout_is_read_and_checked_in_either_dialect_and_from_a_flag(name):
    assert spec_of(with_env(name, "10m")).seconds(name, 7) == 600
    assert spec_of(with_env(name, "")).seconds(name, 7) == 7
    (problem,) = diagnostics_of(with_env(name, "soon"))
    assert (problem.severity, problem.file, problem.line) == ("error", "train.yaml", 4)
    assert name in problem.detail and "'soon'" in problem.detail and "10m" in problem.fix
    assert [p.line for p in diagnostics_of(f"{RAY}envs: {{{name}: soon}}") if p.severity == "error"] == [3]
    with pytest.raises(MusterError, match=name):
        spec_of("run: 'true'", envs={name: "soon"})


def test_a_stored_timeout_that_was_never_checked_gives_the_default():
    assert replace(spec_of("run: x"), envs={"MUSTER_SSH_TIMEOUT": "soon"}).seconds("MUSTER_SSH_TIMEOUT", 7) == 7


@pytest.mark.parametrize(
    ("text", "severity", "words"),
    [
        (with_env("MUSTER_CALL_TIMEOUT", "0s"), "error", "no call"),
        (with_env("MUSTER_SHH_TIMEOUT", "10m"), "warning", 'Did you mean "MUSTER_SSH_TIMEOUT"?'),
        ("secrets: {MUSTER_SSH_TIMEOUT: null}", "warning", "only from envs"),
        (with_env("DATASET", "$DATASET"), "warning", "--env DATASET"),
    ],
)
def test_an_env_that_cannot_do_what_it_seems_to(text, severity, words):
    (problem,) = diagnostics_of(text)
    assert problem.severity == severity and words in f"{problem.detail} {problem.fix}"


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("PATH", "/x:$PATH", "/x:/bin"),
        ("PATH", "${PATH}:/x", "/bin:/x"),
        ("PATH", "/x", "/x:/bin"),
        ("PATH", "~/bin:/usr/bin", "/home/me/bin:/usr/bin"),
        ("LD_LIBRARY_PATH", "/x:${LD_LIBRARY_PATH:-/y}", "/x:/y"),
        ("PYTHONPATH", "/x:~/lib", "/x:/home/me/lib"),
        ("HF_HOME", "$HOME/hf", "/home/me/hf"),
        ("OUT", '"a\\b" `c` $OTHER', '"a\\b" `c` other'),
        ("OUT", "/runs/$SKYPILOT_NODE_RANK", "/runs/3"),
        ("WORKERS", "$(echo 8)", "8"),
    ],
)
def test_a_value_that_needs_a_shell_stays_as_typed_and_the_advice_works(name, value, meant):
    (problem,) = diagnostics_of(with_env(name, value))
    assert (problem.severity, problem.line) == ("warning", 4)
    assert spec_of(with_env(name, value)).envs[name] == value
    advised = problem.fix.partition("with: ")[2]
    node = {"PATH": "/bin", "HOME": "/home/me", "OTHER": "other", "SKYPILOT_NODE_RANK": "3"}
    assert subprocess.check_output(["bash", "-c", f'{advised}; printf %s "${name}"'], env=node, text=True) == meant


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PATH", "/x:/usr/bin:/bin"),
        ("PRICE", "$5"),
        ("PATTERN", "^loss$|^acc$"),
        ("PROMPT", "Answer $question in ${language}"),
        ("ESCAPED", "\\$HOME"),
        ("DATA_PATH", "~/data"),
        ("NCCL_TIMEOUT", "never"),
    ],
)
def test_other_values_get_no_warning(name, value):
    assert not diagnostics_of(with_env(name, value))


def test_the_advice_never_quotes_a_credential():
    token = "hf_" + "madeUpMarker" * 3
    assert token not in repr(diagnostics_of(with_env("ARGUMENTS", f"--token {token} --out $HOME")))
