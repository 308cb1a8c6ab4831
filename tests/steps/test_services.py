"""Servers with a readiness probe."""

import json
import re
import shutil
import urllib.request

import pytest

from tests.support.mirror import CHECKOUT

pytestmark = pytest.mark.slow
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
    def apply(header, run="python3 server.py", code=1, timeout=120):
        probe = {"path": "/", "initial_delay_seconds": timeout, "headers": {"Authorization": header}}
        lab.edit(service={"readiness_probe": probe}, run=run)
        return lab.apply("--allow-interrupt", env={"TOKEN": "open-sesame"}, code=code).all

    lab.write("server.py", GUARDED)
    lab.spec(resources={"cloud": "local", "ports": 8123}, workdir=".", secrets={"TOKEN": None})
    said = apply("Bearer wrong", timeout=20).partition("The service is not ready")[2]
    assert "HTTP 401" in said and '" 401 -' in said
    said = apply("Bearer $TOKEN", code=0)
    assert "The service is ready" in said and "open-sesame" not in said + lab.run("state", "pull", "train").out
    assert "no such model" in apply("x", run="echo no such model; exit 7").partition("exited 7")[2]
