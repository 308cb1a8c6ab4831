"""`muster forward`, to a local node, which shares this machine's ports."""

import socket

from tests.support.lab import command_line, eventually, read_until


def test_a_port_is_forwarded_through_a_drop_and_until_muster_is_killed(lab):
    def passes_on():
        with socket.create_connection(("127.0.0.1", local)) as near, server.accept()[0] as far:
            near.sendall(b"hello")
            return far.recv(5) == b"hello"

    lab.spec()
    lab.apply()
    for ports in (["80x"], ["0"], ["80", "80:81"]):
        assert "Invalid ports" in lab.run("forward", "train", *ports, code=1).err
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = server.getsockname()[1]
        assert "Address already in use" in lab.run("forward", "train", remote, code=1).err
        with socket.create_server(("127.0.0.1", 0)) as probe:
            local = probe.getsockname()[1]
        forwarding = lab.start("forward", "train", f"{local}:{remote}", bufsize=0)
        read_until(forwarding, f"localhost:{local} to port {remote}", stream="stderr")
        assert passes_on()

        (ssh,) = (process for process in lab.client_processes() if "-L127.0.0.1" in command_line(process))
        ssh.kill()
        assert "The connection dropped" in read_until(forwarding, "Forwarding", stream="stderr")
        assert passes_on()
    forwarding.kill()
    lab.finish(forwarding, code=None)
    eventually(lambda: not lab.client_processes())
