"""conda, uv, pip and python on nodes, from real packages that are served on loopback."""

import functools
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from muster.engine.files.file_tree import Entry, FileTree
from muster.engine.steps.tools import named_tools, with_called_files
from tests.support.mirror import MIRROR, NODE_CHANNEL, WHEELS
from tests.support.serving import serve


@pytest.fixture
def mirror():
    """`envs` point every installer at it. While `is_tampered`, micromamba is some other file."""
    state = SimpleNamespace(asked=[], is_tampered=False)

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            state.asked.append(path)
            return __file__ if state.is_tampered and "micromamba" in path else super().translate_path(path)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=MIRROR))
    root = f"http://127.0.0.1:{server.server_port}"
    state.envs = {
        "MUSTER_CONDA_CHANNEL": f"{root}/{NODE_CHANNEL.name}",
        **dict.fromkeys(("PIP_FIND_LINKS", "UV_FIND_LINKS"), f"{root}/{WHEELS.name}/"),
        **dict.fromkeys(("PIP_NO_INDEX", "PIP_DISABLE_PIP_VERSION_CHECK"), "1"),
        "UV_DEFAULT_INDEX": f"{root}/no-index",
        "UV_PYTHON_DOWNLOADS": "never",
    }
    end = serve(server)
    yield state
    end()


def where(module):
    return f'python -c \'import {module}; print({module}.__file__.split("/tools/")[1].split("/lib/")[0])\''


@pytest.mark.unit
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cd x && python3 -m pip install -e .", ["pip", "python3"]),
        (". $(conda info --base)/etc/profile.d/conda.sh\nuv pip install a", ["conda", "uv", "pip"]),
        ("conda create -n a python=3.10 -y", ["conda"]),
        ("x=$(python -V); uvx ruff; pip3 -q install a", ["uv", "pip", "python"]),
        ("# pip install a\nls # uv sync", []),
        ("set -o pipefail; .venv/bin/pip install a; apt install python3-dev python3.11; echo no conda here", []),
        ("docker run python:3.12 --python 3; cat uv.lock $python", []),
    ],
)
def test_a_tool_is_named_by_using_it(script, expected):
    assert named_tools(script) == expected


@pytest.mark.unit
def test_for_a_container_the_files_that_a_script_calls_count_too(tmp_path):
    files = {
        "go.sh": "make; sh go.sh",
        "Makefile": "a:\n\tuv sync; ./t",
        "t": "#!/usr/bin/env python",
        "b.sh": "pip -V",
    }
    tree = FileTree()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        tree.entries[f"~/work/{name}"] = Entry(str(tmp_path / name), "program:" if name == "t" else "file:", True, ())
    assert named_tools(with_called_files("bash ./go.sh # b.sh", tree)) == ["uv", "python"]


@pytest.mark.slow
def test_tools_that_only_other_files_call_come_at_their_first_use(lab, mirror):
    pip = "subprocess.run(['pip', 'install', '-q', 'mdurl'], check=True)"
    lab.write("code/plain.sh", "python -c 'print(1)'")
    lab.write("code/go.sh", "set -e; python3 -V >/dev/null; python3 steps.py; make -s; python3 use.py")
    lab.write("code/steps.py", f"import subprocess; {pip}")
    lab.write("code/Makefile", "all:\n\tuv pip install -q --system semver\n")
    lab.write("code/use.py", "import mdurl, semver; print('both')")
    lab.spec(workdir="code", envs=mirror.envs, run="echo nothing")
    lab.apply()
    (tools,) = lab.home(0).glob(".muster/*/*/tools")
    assert [hook.name for hook in tools.glob("*.hook")] == ["provide.hook"]

    lab.edit(run="bash plain.sh")
    assert lab.apply().by_rank() == {0: ["1"]} and not mirror.asked
    lab.edit(run="bash go.sh && pysemver bump major 1.0.0")
    assert lab.apply().by_rank() == {0: ["both", "2.0.0"]}

    lab.write("code/go.sh", 'eval "$(conda shell.bash hook)"; conda activate base; python -c "import conda; print(3)"')
    lab.edit(run="bash go.sh")
    assert lab.apply().by_rank()[0][-1] == "3"


@pytest.mark.slow
def test_what_scripts_name_is_installed_once_and_a_failure_is_only_a_warning(lab, mirror):
    mention = "echo or try uv sync"
    lab.spec(run=mention)
    result = lab.apply()
    assert "Local nodes download nothing" in result.err and result.by_rank() == {0: ["or try uv sync"]}

    mirror.is_tampered = True
    with_password = mirror.envs["MUSTER_CONDA_CHANNEL"].replace("://", "://me:made-up@")  # and so a secret
    lab.edit(envs={"MUSTER_CONDA_CHANNEL": with_password})
    assert "not the one that muster knows" in lab.apply().err
    mirror.is_tampered = False
    lab.edit(envs=mirror.envs)

    own_files = {name: (lab.home(0) / name).read_text() for name in (".bashrc", ".profile")}
    lab.edit(setup="pip install -q mdurl && uv pip install -q semver", run=f"{where('mdurl')}; {where('semver')}")
    assert lab.apply().by_rank() == {0: ["venv", "venv"]}

    setup = "conda create -qy -n fresh python=3.12 >/dev/null && conda activate fresh && uv pip install -q tomlkit"
    lab.edit(setup=setup, run=f"{where('mdurl')}; conda activate fresh; {where('tomlkit')}")
    assert lab.apply().by_rank()[0][-2:] == ["venv", "conda/envs/fresh"]

    mirror.asked.clear()
    assert "providing" not in lab.apply("--rerun", "run").err and not mirror.asked
    assert {name: (lab.home(0) / name).read_text() for name in own_files} == own_files

    # A conda that the image has, and that no login sets up, is used where it is.
    (tools,) = lab.home(0).glob(".muster/*/*/tools")
    (tools / "conda.hook").unlink()
    (lab.home(0) / "miniconda3").symlink_to((tools / "conda").relative_to(lab.home(0)))
    assert lab.apply("--rerun", "run").by_rank()[0][-1] == "conda/envs/fresh" and not mirror.asked


@pytest.mark.slow
def test_a_python_that_cannot_get_pip_is_replaced_by_one_that_has_it(lab, mirror):
    """As on Ubuntu's images, which have neither pip nor ensurepip. Nothing is left outside the node's own folder."""
    hiding = "sys.modules['ensurepip'] = None; sys.path[:] = [p for p in sys.path if not p.endswith('dist-packages')]"
    lab.write("site/sitecustomize.py", f"import sys\nif sys.base_prefix == '/usr':\n    {hiding}\n")
    envs = mirror.envs | {"PYTHONPATH": "/site", "PIP_NO_CACHE_DIR": "1"}
    lab.spec(envs=envs, file_mounts={"/site": "site"}, run="python -c 'import sys; print(sys.base_prefix)'")
    assert lab.apply().by_rank() == {0: ["/usr"]} and not mirror.asked
    before = set(lab.home(0).iterdir())

    lab.write("site/install.sh", "python -m pip install -q mdurl")
    lab.edit(setup="bash /site/install.sh", run=where("mdurl"))
    assert lab.apply().by_rank() == {0: ["venv"]} and any("micromamba" in path for path in mirror.asked)
    assert set(lab.home(0).iterdir()) == before
