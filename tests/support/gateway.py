"""The loopback gateway to emulated machines. No one dials the addresses that an emulator makes up."""

import contextlib
import shlex
import socket
import socketserver
import threading

from muster.stacks.local import records, sandbox
from muster.stacks.local.node import INIT
from tests.support.mirror import AWS_TOOLS


def proxy_command(port):
    """The trap keeps either cat from outliving a client that hangs up."""
    copy = 'cat <&0 >&3 & up=$!; cat <&3 & trap "kill $up $! 2>/dev/null" EXIT; wait -n'
    return shlex.join(["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{port}; echo %h >&3; {copy}"])


def gateway_server(connect):
    """Calls connect(address, socket) for each client, which names the address in its first line."""

    class Gateway(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            connect(self.rfile.readline().decode().strip(), self.connection)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    return Server(("127.0.0.1", 0), Gateway)


def stay_silent(client):
    with contextlib.suppress(OSError):
        while client.recv(4096):
            pass


def relay(client, endpoint):
    with socket.create_connection((endpoint.address, endpoint.port)) as server:
        threading.Thread(target=_pump, args=(client, server), daemon=True).start()
        _pump(server, client)


def _pump(source, sink):
    with contextlib.suppress(OSError):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def install_sudo(config):
    """Gives a node a sudo that allows writing to the console and powering off."""
    allowed = {
        "-n tee /dev/console": f"exec tee -a {records.ON_NODE}/console",
        "-n -l poweroff": "",
        "-n poweroff": f": >{sandbox.HALTED} && kill -KILL -1",
    }
    cases = "".join(f"'{command}') {action} ;; " for command, action in allowed.items())
    (config / "bin/sudo").write_text(f'#!/bin/sh\ncase "$*" in {cases}*) exit 1 ;; esac\n')
    (config / "bin/sudo").chmod(0o755)


def console_volume(folder):
    """Returns the volume through which a node's console reaches this folder, which outlives it."""
    return {records.ON_NODE: str(folder)}


def console_text(folder):
    """Returns what a node wrote to its console, as a serial line delivers it."""
    file = folder / "console"
    return file.read_text().replace("\n", "\r\n") if file.exists() else ""


def equip(config, command, gateway_port, rclone_variables):
    """Gives a node FUSE, rclone and an ssh that goes through the gateway. Returns its new boot command."""
    through_gateway = shlex.quote(f"ProxyCommand={proxy_command(gateway_port)}")
    (config / "bin/ssh").write_text((config / "bin/ssh").read_text().replace(" -F ", f" -o {through_gateway} -F "))
    for name, path in (("rclone", "bin/rclone"), ("fusermount3", "sbin/fusermount3")):
        (config / "bin" / name).write_text(f'#!/bin/sh\n{rclone_variables} exec {AWS_TOOLS / path} "$@"\n')
        (config / "bin" / name).chmod(0o755)
    init = command.index(INIT)
    tools = ["--ro-bind", str(AWS_TOOLS), str(AWS_TOOLS)]
    fuse = ["--dev-bind", "/dev/fuse", "/dev/fuse", "--cap-add", "CAP_SYS_ADMIN"]
    return [*command[:init], *tools, *fuse, "/usr/bin/unshare", "--mount", "--propagation=shared", *command[init:]]
