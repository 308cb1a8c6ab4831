"""Facts about muster's imports, which the warm starts and the type check rely on."""

import ast
import graphlib
import importlib.util
import re
import tomllib

import pytest

from tests.support.mirror import CHECKOUT

pytestmark = pytest.mark.unit


def names_imported_on_load(node, package):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (source, *(f"{source}.{alias.name}" for alias in node.names))
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from names_imported_on_load(child, package)


def test_no_modules_import_each_other_as_they_load():
    """Most are imported late, so each must load whichever came before it."""
    imports = {}
    for file in (file for top in ("engine", "stacks", "schemas") for file in (CHECKOUT / top).rglob("*.py")):
        package = ".".join(("muster", *file.relative_to(CHECKOUT).parent.parts))
        name = package if file.stem == "__init__" else f"{package}.{file.stem}"
        # A package is importable from the moment that it begins to load, so its modules may name it.
        imports[name] = set(names_imported_on_load(ast.parse(file.read_bytes()), package)) - {package}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises at a cycle, and names it
    assert order.index("muster.engine.state.model") < order.index("muster.engine.apply.runner")


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_mypy_reads_every_service_that_a_program_uses(cloud):
    """It would let any use of a service pass that it has skipped."""
    overrides = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["mypy"]["overrides"]
    (read,) = (each["module"] for each in overrides if each.get("follow_imports") == "normal")
    used = set(
        re.findall(rf"(?<![\w.]){cloud}\.(\w+)\.[A-Za-z]", (CHECKOUT / f"stacks/{cloud}/program.py").read_text())
    )
    assert used and {f"pulumi_{cloud}.{service}.*" for service in used} <= set(read)
