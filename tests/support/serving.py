"""What both cloud emulators need in order to run: their servers, and a Pulumi plugin that is the bridge."""

import functools
import shlex
import sys
import tempfile
import threading

from tests.support.mirror import CHECKOUT

_TEMPORARY = tempfile.gettempdir()  # before a test points TMPDIR at its own folder


@functools.cache
def _plugin_cache():
    """Shared by this process's tests, and removed when it exits."""
    return tempfile.TemporaryDirectory(prefix="bridge-", dir=_TEMPORARY)


def install_plugin(folder, package):
    """Returns the folder, for PATH."""
    folder.mkdir()
    launcher = folder / f"pulumi-resource-{package}"
    plugin = shlex.join([sys.executable, "-m", "tests.support.bridge.plugin", package])
    cache = shlex.quote(_plugin_cache().name)
    launcher.write_text(f"#!/bin/sh\ncd {shlex.quote(str(CHECKOUT))} && BRIDGE_CACHE={cache} exec {plugin}\n")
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
