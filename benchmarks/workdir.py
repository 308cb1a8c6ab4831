"""A plan of a large workdir that has not changed, beside looking at its files and beside hashing them."""

import shutil
import subprocess
import sys
import time

from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.nodes import write_small_files
from muster.engine.files.stat_cache import SETTLING_SECONDS
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.stacks import registry
from tests.support.lab import MUSTER
from tests.support.model import state_after

FILES = 50_000
SPEC = {"resources": {"cloud": "aws"}, "num_nodes": 4, "workdir": "work", "setup": "make", "run": "make train"}
GITIGNORE = """
    __pycache__/ *.py[cod] *.so *.o *.a *.egg *.egg-info/ .eggs/ build/ dist/ wheels/ sdist/ MANIFEST *.log *.tmp *.swp
    .coverage .coverage.* coverage.xml htmlcov/ .tox/ .nox/ .cache .pytest_cache/ .mypy_cache/ .ruff_cache/ .hypothesis/
    .env .venv env/ venv/ .idea/ .vscode/ .DS_Store .ipynb_checkpoints docs/_build/ /site node_modules/ wandb/ runs/
    outputs/ checkpoints/ *.ckpt *.pt *.pth *.safetensors *.npy *.parquet *.tar.gz !keep.log
"""
HASH_ALL = ["find", "work", "-type", "f", "-exec", "sha256sum", "{}", "+"]
WALK = """
import os
def walk(folder):
    count = 0
    for item in os.scandir(folder):
        item.stat(follow_symlinks=False)
        count += walk(item.path) if item.is_dir(follow_symlinks=False) else 1
    return count
print(walk("work"))
"""


def lay_out(lab, count):
    """The state is the one that an apply of these files would leave."""
    work = lab.write("work/.gitignore", "\n".join(GITIGNORE.split()) if count else "").parent
    write_small_files(work, count)
    sums = subprocess.check_output(HASH_ALL, cwd=lab.project, text=True).splitlines()
    digests = {line.partition("  work/")[2]: line[:32] for line in sums}
    lab.spec(**SPEC)
    with Transaction(Store(str(lab.project / ".muster")), "train", "apply") as transaction:
        transaction.save(state_after(SPEC, digests, cloud=registry.open_catalog("aws")))
    time.sleep(SETTLING_SECONDS)


def plan(name, lab, *, has_cache=True):
    cache = lab.root / f"cache-{has_cache}"
    return Side(
        name,
        [MUSTER, "plan", "train.yaml"],
        lab,
        before=lambda: has_cache or shutil.rmtree(cache, ignore_errors=True),
        check=lambda output: "No changes." in output,
        env={"XDG_CACHE_HOME": str(cache)},
    )


def beside_the_floors(lab, empty):
    plain, warm = plan("plan, empty workdir", empty), plan("plan", lab)
    cold = plan("plan, no cache", lab, has_cache=False)
    walk = Side("Python lstat walk", [sys.executable, "-IS", "-c", WALK], lab, check=lambda out: int(out) == FILES + 1)
    hashing = Side("sha256sum", HASH_ALL, lab, check=lambda output: output.count("\n") == FILES + 1)
    compare(f"Plan an unchanged workdir of {FILES:,} files", [plain, warm, walk, cold, hashing], rounds=11)
    goal("beyond the plain plan, times the walk", (warm.median - plain.median) / walk.median, at_most=2)
    goal("with no cache, times sha256sum", cold.median / hashing.median, at_most=1)


def beside_a_tenth(small, large):
    for has_cache in (True, False):
        few = plan(f"{FILES:,} files", small, has_cache=has_cache)
        many = plan(f"{10 * FILES:,} files", large, has_cache=has_cache)
        compare(f"Plan ten times the files, with {'the' if has_cache else 'no'} cache", [few, many], 3, has_cache)
        goal("times the time", many.median / few.median, at_most=12)
        goal("times the memory", many.megabytes / few.megabytes, at_most=12)


def main():
    with new_lab() as empty, new_lab() as lab, new_lab() as large:
        lay_out(empty, 0)
        lay_out(lab, FILES)
        beside_the_floors(lab, empty)
        lay_out(large, 10 * FILES)
        beside_a_tenth(lab, large)
