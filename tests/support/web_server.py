"""A web server for a node to run."""

import shlex


def head_address(lab):
    """No other test binds it, so its ports stay free."""
    return lab.status()["nodes"][0]["address"]


def serve(address, port):
    handler = "http.server.SimpleHTTPRequestHandler"  # HTTPServer would ask DNS for the address's name
    server = f"socketserver.ThreadingTCPServer(({address!r}, {port}), {handler})"
    return shlex.join(["python3", "-c", f"import http.server, socketserver; {server}.serve_forever()"])
