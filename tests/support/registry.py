"""Small images made of this machine's own programs, and a registry on loopback that serves them."""

import base64
import functools
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.mirror import CACHE, PODMAN

_PROGRAMS = "bash cat chmod chown env grep id ln ls mkdir mktemp mv od rm sed setsid sleep ssh stat tar touch tr xargs"
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_TEXTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nray:x:4322:4322::/home/ray:/bin/bash\n",
    "etc/profile": "PATH=/bin\n",  # as Debian's does
    "etc/ssh/ssh_config": "Include /etc/ssh/ssh_config.d/*.conf\n",
    "root/.bashrc": "export FROM_BASHRC=image\n",
    "tmp/.keep": "",
}


def _tar(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in files.items():
            header = tarfile.TarInfo(name.lstrip("/"))
            header.size, header.mode = len(content), 0o755
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()


@functools.cache
def _base_layer():
    files = {name: text.encode() for name, text in _TEXTS.items()}
    # Some programs find their libraries from their own path, so each keeps that, behind a script in /bin.
    for name in _PROGRAMS.split():
        program = Path(shutil.which(name, path=f"{CACHE}/muster/tools/bin:/usr/bin:/bin")).resolve()
        needed = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
        files |= {path: Path(path).read_bytes() for path in map(os.path.normpath, re.findall(r"(/\S+) \(", needed))}
        if program.is_relative_to(CACHE):
            files[str(program)] = program.read_bytes()
            files[f"bin/{name}"] = f'#!/bin/bash\nexec {program} -F /etc/ssh/ssh_config "$@"\n'.encode()
        else:
            files[f"bin/{name}"] = program.read_bytes()
    return _tar(files)


class Registry:
    """Asks for a password once `login` is set. `pulls` lists the manifests that it has sent.

    Only inside a network namespace of the test's own may `host` be another than loopback's.
    """

    def __init__(self, host="127.0.0.1"):
        self.login, self.pulls, self._content = None, [], {}
        self._server = ThreadingHTTPServer((host, 0), functools.partial(_Handler, self))
        self.address = f"{host}:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, tag, has_bash=True, **config):
        """Returns the image's name. /version in it holds the tag."""
        layers = [_base_layer()] if has_bash else []
        layers.append(_tar({"version": tag.encode()}))
        described = [self._add(layer, "application/vnd.oci.image.layer.v1.tar") for layer in layers]
        image = {
            "os": "linux",
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "config": {"Env": ["PATH=/opt/image/bin:/bin"], **config},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in described]},
        }
        settings = self._add(json.dumps(image).encode(), "application/vnd.oci.image.config.v1+json")
        manifest = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": settings, "layers": described}
        self._content[tag] = json.dumps(manifest).encode()
        self._add(self._content[tag], _MANIFEST)  # Docker's daemon fetches it by its digest
        return f"{self.address}/tiny:{tag}"

    def serve(self, lab):
        """Gives the lab podman. Returns the file mount that lets its nodes use this registry without TLS."""
        lab.env["PATH"] = f"{lab.root}/engine:{lab.env['PATH']}"
        (lab.root / "engine").mkdir()
        (lab.root / "engine/podman").symlink_to(PODMAN / "bin/podman")
        lab.write("registries.conf", f'[[registry]]\nlocation = "{self.address}"\ninsecure = true\n')
        return {"~/.config/containers/registries.conf": "registries.conf"}

    def answer(self, path, authorization):
        if self.login and authorization != "Basic " + base64.b64encode(self.login.encode()).decode():
            return 401, b"{}"
        name = path.rpartition("/")[2]
        if name and name not in self._content:
            return 404, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        if "/manifests/" in path:
            self.pulls.append(name)
        return 200, self._content.get(name, b"{}")

    def _add(self, content, kind):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self._content[digest] = content
        return {"mediaType": kind, "digest": digest, "size": len(content)}


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, registry, *arguments):
        self._registry = registry
        super().__init__(*arguments)

    def handle(self):
        """A client tries TLS first, and would wait for an answer to its greeting."""
        if self.rfile.peek(1)[:1] in (b"G", b"H"):  # Docker's daemon asks with HEAD, and then with GET
            super().handle()

    def do_GET(self):
        status, body = self._registry.answer(self.path, self.headers["Authorization"])
        self.send_response(status)
        self.send_header("WWW-Authenticate", 'Basic realm="tests"')
        self.send_header("Content-Type", _MANIFEST if status == 200 else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
