"""Every file that a person types or edits, in the forms that editors and shells save it."""

import json
import re
from pathlib import Path

import pytest
import yaml

import muster
from muster.engine.files.scanning import scan
from muster.engine.plan import saved
from muster.engine.state import documents
from muster.engine.state.decoding import decode_state
from muster.schemas.diagnostics import MusterError
from tests.support.mirror import CHECKOUT

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("here")]
RELEASED = CHECKOUT / "tests/state/format-1"
WINDOWS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "both": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
}
POWERSHELL = WINDOWS | {
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


def loaded(content, **overrides):
    Path("train.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return muster.load("train.yaml", **overrides)[0]


def quoted(value, key=None):
    if isinstance(value, dict) and key != "post_data":  # which is JSON, where quotes mean something
        return {key: quoted(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(quoted, value))
    return json.dumps(value) if isinstance(value, int | float) else value


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("tests/support/faults/seeds/*.yaml")), ids=lambda path: path.stem)
def test_a_spec(path):
    text = path.read_text()
    tree, names = yaml.safe_load(text), r"\b(aws|gcp|us-east-1[ab]?|us-central1(-a)?|token|tpu-v2-8|high)\b"
    forms = {name: save(text) for name, save in POWERSHELL.items()} | {
        "markers": f"%YAML 1.2\n---\n{text}...\n",
        "quoted numbers": yaml.safe_dump(quoted(tree), sort_keys=False),
        "capitals": re.sub(names, lambda name: name[0].upper(), text).replace("T4", "t4"),
        "empty values": f"{text}ssh_keys:\nprotect:\npower: ~\n",
        "merged": yaml.safe_dump({"_base": tree}, sort_keys=False).replace("_base:", "_base: &base") + "<<: *base\n",
    }
    clean = loaded(text).spec
    assert [name for name, content in forms.items() if loaded(content).spec != clean] == []


def test_a_word_in_a_block_is_not_misread_for_its_newline():
    spec = loaded("protect: |\n  true\npower: |\n  stopped\nresources: {ports: 80.0}").spec
    assert (spec.protect, spec.power, spec.first_choice.ports) == (True, "stopped", ((80, 80),))


@pytest.mark.parametrize("save", WINDOWS.values(), ids=WINDOWS)
def test_settings_and_ignore_files(save):
    Path("muster.toml").write_bytes(save('cloud = "AWS"\nmax_hourly_cost = "9.5"\n[network]\n\tvpc = "café"\n'))
    Path(".skyignore").write_bytes(save("café\n*.toml\n*.yaml\n"))
    Path("café").touch()
    file = loaded("workdir: .")
    assert (file.settings.cloud, file.settings.max_hourly_cost, file.spec.network.vpc) == ("aws", 9.5, "café")
    assert list(scan(file.spec, None).manifest) == ["~/sky_workdir/.skyignore"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('cloud\xa0= "aws"', "There is a no-break space in column 6."),
        ('cloud =\xa0"aws"', "There is a no-break space in column 8."),
        ('\xa0\xa0cloud = "aws"', "There is a no-break space in column 1."),
        ("cloud = \u201caws\u201d", "There is a curly quote in column 9."),
    ],
)
def test_a_character_pasted_into_the_settings_is_named(line, cause):
    Path("muster.toml").write_text(f'state = "s"\r\n{line}\r\n')
    with pytest.raises(MusterError) as refused:
        loaded("run: r")
    assert [(found.line, found.detail) for found in refused.value.diagnostics] == [(2, cause)]


def test_an_ignore_file_that_git_could_not_read_is_named():
    Path(".gitignore").write_bytes(POWERSHELL["utf-16"](".env\n"))
    (said,) = scan(loaded("workdir: .").spec, None).diagnostics
    assert (said.summary, said.detail.split()[0]) == ("An ignore file is not UTF-8", ".gitignore:")


@pytest.mark.parametrize("encoding", ["cp1252", "shift_jis", "utf-16-le", "utf-32"])
def test_an_env_file_in_another_encoding_is_refused_and_not_guessed_at(encoding):
    Path(".env").write_bytes("ANGLE=90°\n".encode(encoding))
    with pytest.raises(MusterError) as refused:
        loaded("run: r", env_file=".env")
    assert [(found.file, found.summary) for found in refused.value.diagnostics] == [(".env", "Invalid env file")]


def test_an_env_file_is_not_refused_for_looking_like_noise():
    noise = "\x1b[1m%^&*\x01\x02©§¶日яλ" * 20
    Path(".env").write_bytes(f"# coding: latin-1\nA='{noise}'".encode())
    assert loaded("run: r", env_file=".env").spec.envs == {"A": noise}


@pytest.mark.parametrize("value", [b'"caf\xe9"', b'"\\ud800"', b"NaN", b"1e999", b"9" * 30, b"9" * 5000], ids=len)
def test_a_stored_document_that_is_not_strict_json_is_refused(value):
    content = b'{"format_version": 1, "value": %s}' % value
    with pytest.raises(MusterError) as refused:
        documents.decode(content, dict, newest=1, file="state.json", what="state", fix="Restore it.")
    assert [(d.file, d.summary) for d in refused.value.diagnostics] == [("state.json", "Cannot read the state")]


@pytest.mark.parametrize("save", POWERSHELL.values(), ids=POWERSHELL)
def test_env_files_saved_plans_and_states(save):
    Path(".env").write_bytes(save('A=3.10\n\tB="é\n$(id)"\nEMPTY=\n'))
    assert loaded("workdir: .", env_file=".env").spec.envs == {"A": "3.10", "B": "é\n$(id)", "EMPTY": ""}

    plan, state = (RELEASED / "plan.json"), (RELEASED / "state.json")
    (copy := Path("plan.json")).write_bytes(save(json.dumps(json.loads(plan.read_text()), indent="\t")))
    assert saved.is_saved_plan(copy) and saved.read_plan(copy) == saved.read_plan(plan)
    assert "~/sky_workdir/plan.json" not in scan(loaded("workdir: .").spec, None).entries
    assert decode_state(save(state.read_text()), "", "") == decode_state(state.read_bytes(), "", "")
