"""What both cloud emulators need in order to run: their servers, and a Pulumi plugin that is the bridge."""

import functools
import hashlib
import shlex
import sys
import threading
from importlib.metadata import version

from tests.support.mirror import CACHE, CHECKOUT


@functools.cache
def _plugin_variables(package):
    """All tests share the plugin's cache. It is named after the code that fills it, and goes with the mirror."""
    sdk = version(f"pulumi_{package}")
    code = b"".join(file.read_bytes() for file in sorted(CHECKOUT.glob("tests/support/bridge/*.py")))
    cache = CACHE / f"bridge/{package}-{sdk}-{hashlib.sha256(code).hexdigest()[:16]}"
    cache.mkdir(parents=True, exist_ok=True)
    return f"BRIDGE_VERSION={sdk} BRIDGE_CACHE={shlex.quote(str(cache))}"


def install_plugin(folder, package):
    """Returns the folder, for PATH."""
    folder.mkdir()
    launcher = folder / f"pulumi-resource-{package}"
    plugin = shlex.join([sys.executable, "-m", "tests.support.bridge.plugin", package])
    launcher.write_text(f"#!/bin/sh\ncd {shlex.quote(str(CHECKOUT))} && {_plugin_variables(package)} exec {plugin}\n")
    launcher.chmod(0o755)
    return folder


def as_proxy(url):
    """The variables that send a request for any host but loopback there, to be refused."""
    proxies = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
    return proxies | {name.lower(): value for name, value in proxies.items()}


def serve(*servers):
    """Returns a function that ends them."""
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()

    def end():
        for server in servers:
            server.shutdown()
            server.socket.close()

    return end
