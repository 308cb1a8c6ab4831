"""Servers with a probe, Ray's order of commands, and a workdir from git."""

import functools
import http.server
import json
import re
import shutil
import threading
import urllib.request

import pytest
import yaml

from tests.support.mirror import CHECKOUT

GUARDED = """
import http.server, os, socketserver
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer " + os.environ["TOKEN"] else 401)
        self.end_headers()
print("loading the model")
socketserver.TCPServer.allow_reuse_address = True
socketserver.TCPServer((os.environ["MUSTER_HEAD_IP"], 8123), Handler).serve_forever()
"""


def test_apply_returns_when_the_example_service_answers_and_says_where(lab):
    shutil.copytree(CHECKOUT / "examples/service", lab.project, dirs_exist_ok=True)
    for _ in ("the first time", "with nothing to do"):
        said = lab.run("apply", "service.yaml", "--cloud", "local", "-y").err
        address = re.search(r"answers at (http://127\.\S+:8080)", said)[1]
        with urllib.request.urlopen(f"{address}/predict", b'{"text": "great good"}') as answer:
            assert json.load(answer) == {"score": 3}


def test_a_probe_that_never_passes_fails_with_the_log_and_one_may_carry_a_secret(lab):
    def apply(header, run="python3 server.py", code=1, patience=120):
        probe = {"path": "/", "initial_delay_seconds": patience, "headers": {"Authorization": header}}
        lab.edit(service={"readiness_probe": probe}, run=run)
        return lab.apply("--allow-interrupt", env={"TOKEN": "open-sesame"}, code=code).all

    lab.write("server.py", GUARDED)
    lab.spec(resources={"cloud": "local", "ports": 8123}, workdir=".", secrets={"TOKEN": None})
    said = apply("Bearer wrong", patience=20).partition("The service is not ready")[2]
    assert "HTTP 401" in said and '" 401 -' in said
    said = apply("Bearer $TOKEN", code=0)
    assert "The service is ready" in said and "open-sesame" not in said + lab.run("state", "pull", "train").out
    assert "no such model" in apply("x", run="echo no such model; exit 7").partition("exited 7")[2]


@pytest.mark.slow
def test_a_ray_file_runs_in_rays_order_and_its_workers_come_and_go_around_the_head(lab):
    def write(workers, note="first"):
        lab.write("conf/note", note)
        kinds = {"head": {"node_config": {"InstanceType": "m6i.large"}, "resources": {}}}
        kinds["cpu"] = kinds["head"] | {"min_workers": workers, "resources": {"special": 1}}
        daemon = "nohup sleep 999 >/dev/null 2>&1 &"
        keys = {
            "cluster_name": "train",
            "max_workers": 9,
            "provider": {"type": "aws", "region": "us-east-1"},
            "head_node_type": "head",
            "available_node_types": kinds,
            "file_mounts": {"~/conf/": "conf/note"},
            "cluster_synced_files": ["~/made", "~/never-made"],
            "initialization_commands": ["echo init $(cat conf/note) >> log"],
            "setup_commands": ["echo 'export KEPT=bashrc' >> ~/.bashrc; export LOST=1; cd /", "echo $KEPT$LOST >> log"],
            "head_setup_commands": ["echo by the head > made", "! grep broken conf/note"],
            "worker_setup_commands": ["cat made >> log"],
            "head_start_ray_commands": ["echo head >> log", daemon],
            "worker_start_ray_commands": ["echo $RAY_HEAD_IP $RAY_OVERRIDE_RESOURCES >> log", daemon],
        }
        lab.write("train.yaml", yaml.safe_dump(keys))

    def apply(*words, **options):
        return lab.apply("--cloud", "local", *words, **options)

    def log(rank):
        return (lab.home(rank) / "log").read_text().splitlines()

    write(2)
    apply()
    head = lab.status()["nodes"][0]["address"]
    assert log(0) == ["init first", "bashrc", "head"]
    assert log(2) == ["init first", "bashrc", "by the head", f'{head} {{"special":1}}']
    daemons, second = lab.sleepers(3), lab.status()["nodes"][2]["machine_id"]
    assert lab.planned("--cloud", "local") == {}

    write(1)
    assert lab.planned("--cloud", "local")["train.cpu[1]"] == "stop"
    apply("--allow-interrupt")
    assert lab.status()["parked"] == ["train.cpu[1]"] and lab.node_processes("999") < daemons
    lab.run("drift")
    write(3)
    apply()
    assert lab.status()["nodes"][2]["machine_id"] == second and len(log(2)) == 5 and len(log(0)) == 3

    write(3, "broken")
    apply("--allow-interrupt", code=1)
    write(3, "second")
    assert "--allow-interrupt" in apply(code=1).err
    apply("--allow-interrupt")
    assert not lab.sleepers(4) & daemons

    lab.run("stop", "train", "-y")
    lab.run("start", "train", "-y")
    assert log(3)[-1].split()[0] == lab.status()["nodes"][0]["address"] and lab.sleepers(4)
    lab.run("cancel", "train")
    assert not lab.node_processes("999") and set(lab.planned("--cloud", "local").values()) == {"run"}


def test_every_node_gets_the_same_commit_of_a_private_repository_until_asked_for_a_newer(lab):
    source = lab.root / "source"
    source.mkdir()

    def commit(text):
        for name in ("code", "config"):
            (source / name).write_text(text)
        for words in (("init", "-b", "main"), ("add", "."), ("commit", "-m", text), ("update-server-info",)):
            lab.git(*words, cwd=source)

    class Private(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            super().do_GET() if self.headers["Authorization"] == "Basic eC1hY2Nlc3MtdG9rZW46dDBr" else self.send_error(
                403
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Private, directory=source)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        commit("one")
        lab.write("mine", "-mounted")
        workdir = {"url": f"http://127.0.0.1:{server.server_port}/.git", "ref": "main"}
        lab.write("code", "from a folder")
        lab.spec(workdir=".")
        lab.apply()
        lab.spec(workdir=workdir, file_mounts={"config": "mine"}, run="cat code config; echo")
        assert "set GIT_TOKEN" in lab.apply(code=1).err
        lab.env["GIT_TOKEN"] = "t0k"
        assert lab.apply().by_rank() == {0: ["one-mounted"]}
        commit("two")
        lab.edit(num_nodes=2)
        assert lab.apply().by_rank() == {0: ["one-mounted"], 1: ["one-mounted"]}
        assert lab.apply("--rerun", "sync").by_rank() == {0: ["two-mounted"], 1: ["two-mounted"]}
        lab.edit(file_mounts={})
        assert lab.apply().by_rank() == {0: ["twotwo"], 1: ["twotwo"]}
        server.shutdown()
    assert lab.planned() == {} and "eC1h" not in (lab.home(0) / "sky_workdir/.git/config").read_text()
