"""Absurd input is refused by name, by the installed command, within 256 MB of address space."""

import resource

import pytest

from muster.schemas.accelerators import NAMES

MIB = 1 << 20
RAY = "cluster_name: a\nprovider: {type: aws, region: us-east-1}\n"


def lines(template, count):
    return "".join(template.format(n=n, next=n + 1) + "\n" for n in range(count))


def spec(text, summary):
    return "train.yaml", text, summary


ABSURD = {
    "size": spec(lambda: "# " + "x" * 20 * MIB, "Spec too large"),
    "nesting": spec(lambda: "run: " + "[" * 900, "Spec too complex"),
    "values": spec(lambda: "run: [" + "1," * 400_000 + "]", "Spec too complex"),
    "documents": spec(lambda: "--- a\n" * 150_000, "Spec too complex"),
    "aliases": spec(lambda: "_0: &a0 [x]\n" + lines("_{next}: &a{next} [*a{n}, *a{n}, *a{n}]", 25), "Spec too complex"),
    "merges": spec(
        lambda: "_0: &a0 {x: 1}\n" + lines("_{next}: &a{next} {{<<: [*a{n}, *a{n}]}}", 28), "Spec too complex"
    ),
    "aliased text": spec(lambda: f"run: &a {'x' * 900_000}\nenvs:\n" + lines("  A{n}: *a", 5000), "Spec too large"),
    "filled text": spec(
        lambda: f"envs: {{A: {'x' * 500_000}}}\nworkdir: {'$A' * 100_000}", "Too long with its variables"
    ),
    "alternatives": spec(
        lambda: (
            f"resources:\n  gpus: {[f'1GB+:{n + 1}' for n in range(100)]}\n  any_of:\n"
            + lines("  - {{cpus: {next}}}", 100)
        ),
        "Too many alternatives",
    ),
    "mistakes": spec(lambda: lines("num_nodes_{n}: 1", 9000), "Too many mistakes"),
    "long word": spec(lambda: f"resources: {{gpus: {''.join(NAMES) * 2500}}}", "Unknown GPU type"),
    "nodes": spec(lambda: "num_nodes: 999999999", "Too many nodes"),
    "hosts": spec(lambda: "hosts:\n" + lines("- host-{n}", 19_000), "List too long"),
    "workers": spec(lambda: RAY + "min_workers: 999999999\nmax_workers: 999999999", "Too many nodes"),
    "worker_ips": spec(
        lambda: "provider:\n  type: local\n  head_ip: h\n  worker_ips:\n" + lines("  - w{n}", 19_000), "List too long"
    ),
    "env file size": (".env", lambda: "A=" + "x" * 20 * MIB, "Invalid env file"),
    "env file lines": (".env", lambda: lines("A{n}=1", 100_000), "Invalid env file"),
    "env file doubling": (".env", lambda: "A0=x\n" + lines("A{next}=${{A{n}}}${{A{n}}}", 60), "Invalid env file"),
    "settings size": ("muster.toml", lambda: lines("a{n} = 1", 1_000_000), "Invalid muster.toml"),
    "settings nesting": ("muster.toml", lambda: "a = " + "[" * 9000, "Invalid muster.toml"),
    "settings dots": ("muster.toml", lambda: "a." * 30_000 + "a = 1", "Invalid muster.toml"),
    "settings mistakes": ("muster.toml", lambda: lines("a{n}=1", 8000), "Too many mistakes"),
}


def confine():
    resource.setrlimit(resource.RLIMIT_AS, (256 * MIB, 256 * MIB))


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_input_is_refused_in_a_few_lines(lab, name):
    file, text, summary = ABSURD[name]
    for path, content in ({"train.yaml": "", ".env": ""} | {file: text()}).items():
        (lab.project / path).write_text(content)
    said = lab.run("validate", "train.yaml", "--env-file", ".env", code=1, preexec_fn=confine).err
    assert f"error: {summary}" in said and file in said and len(said) < 50_000
