"""A call, or a process under sudo, begins by importing only the module of its function."""

import subprocess

from muster.engine.agent import installation

IMPORT_EACH_FIRST = """
import importlib, pathlib, sys
folder = pathlib.Path(sys.argv[1])
sys.path.insert(0, str(folder.parent))
for module in sorted({path.stem for path in folder.glob("*.py")} - {"__init__", "start"}):
    for loaded in [name for name in sys.modules if name.startswith(folder.name)]:
        del sys.modules[loaded]
    importlib.import_module(f"{folder.name}.{module}")
    print(module)
"""


def test_any_module_can_be_imported_first(agent):
    folder = agent.folder / "agent" / installation.version()
    command = [folder / "muster-agent", "-I", "-S", "-c", IMPORT_EACH_FIRST, folder]
    done = subprocess.run(command, env=agent.variables, capture_output=True, text=True)
    assert (done.stderr, "syncing" in done.stdout.split()) == ("", True)
