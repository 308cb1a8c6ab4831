"""The way to a pod's sshd, through the API server. Run with a pod's name, this module is OpenSSH's ProxyCommand."""

import contextlib
import socket
import sys

from muster.schemas.diagnostics import MusterError, error
from muster.stacks.errors import CloudError
from muster.stacks.kubernetes import openssh, sites
from muster.stacks.kubernetes.api import Api, Refusal
from muster.stacks.kubernetes.exec_stream import ExecStream
from muster.stacks.kubernetes.names import FOLDER
from muster.stacks.transport import proxy_command

_SILENCE = 120
_CHUNK = 1 << 16
# Once the pod is ending, a login would only keep it for its whole grace period.
_SERVE = f"""cd {FOLDER}; [[ ! -e ending ]] || {{ echo The pod is ending. >&2; exit 1; }}
[[ -e ready ]] && exec ./sshd -i -e -f {FOLDER}/sshd_config; echo"""
_ASK = f"""cd {FOLDER}; until [[ -s pid ]]; do sleep 0.05; done; [[ -e ready ]] || echo "$HOSTTYPE"
"""
# Each step can be repeated, and two at once only waste time.
_INSTALL = f"""cd {FOLDER} && mkdir ssh.$$ && head -c {{size}} | tar -xzmf - --no-same-owner -C ssh.$$ || exit
ln -sn ssh.$$ ssh 2>/dev/null; bin/ssh-keygen -qt ed25519 -N '' -f key.$$ </dev/null || exit
ln key.$$ host_key 2>/dev/null; ./sshd -t -f sshd_config && : >ready && kill -USR2 "$(<pid)" && echo installed"""
_HOLD = f"printf -v now '%(%s)T' -1; echo $((now + {{seconds}})) >{FOLDER}/held"
_PROCESSORS = {"powerpc64le": "ppc64le"}  # where bash and uname differ


def open_tunnel(api: Api, pod: str) -> ExecStream:
    """Starts an sshd for one login. A pod that a queue has admitted gets its sshd here."""
    try:
        stream = ExecStream(api, pod, _SERVE)
    except Refusal as refusal:
        if refusal.code in (400, 404):  # the pod has ended or gone, which the next look at the cluster shows
            raise CloudError("transient", *refusal.diagnostics) from None
        raise
    stream.socket.settimeout(_SILENCE)
    with contextlib.suppress(OSError):  # which the login then meets, and explains
        if stream.socket.recv(1, socket.MSG_PEEK) == b"\n":
            stream.close()
            install_sshd(api, pod)
            stream = ExecStream(api, pod, _SERVE)
    stream.socket.settimeout(None)
    return stream


def install_sshd(api: Api, pod: str, *, hold_seconds: int = 0) -> None:
    """Sends OpenSSH, unless the pod has it. The pod may be given further seconds to wait to be configured."""
    processor, complaint = _run(api, pod, _ASK + (_HOLD.format(seconds=hold_seconds) if hold_seconds else ""))
    if processor:
        try:
            archive = openssh.archive_for(_PROCESSORS.get(processor, processor)).read_bytes()
        except MusterError as problem:
            raise CloudError("permanent", *problem.diagnostics) from None
        said, complaint = _run(api, pod, _INSTALL.format(size=len(archive)), archive)
        complaint = "" if said == "installed" else complaint or "The connection dropped."
    if complaint:
        fix = "The image needs glibc 2.17 or later. As root, sshd needs SETUID, SETGID and SYS_CHROOT."
        raise CloudError("permanent", error("Cannot start sshd in the pod", f"{pod}: {complaint}", fix))


def hold(api: Api, pod: str) -> None:
    """Tells a pod that an apply still waits for the rest of its gang."""
    with contextlib.suppress(CloudError):
        _run(api, pod, _HOLD.format(seconds=0))


def _run(api: Api, pod: str, script: str, given: bytes = b"") -> tuple[str, str]:
    """Returns the script's output, and its complaint if it failed."""
    stream, said = ExecStream(api, pod, script), b""
    stream.socket.settimeout(_SILENCE)
    with contextlib.suppress(OSError):
        for start in range(0, len(given), _CHUNK):
            stream.socket.sendall(given[start : start + _CHUNK])
        while data := stream.socket.recv(_CHUNK):
            said += data
    complaint = stream.close()
    return said.decode(errors="replace").strip(), "" if stream.has_succeeded else complaint or "It did not answer."


def _serve_openssh(pod: str) -> str:
    stream = open_tunnel(sites.connect_helper(), pod)
    proxy_command.relay(stream)
    return stream.close()


if __name__ == "__main__":
    try:
        sys.exit(_serve_openssh(sys.argv[1]) or 0)
    except MusterError as problem:
        sys.exit(str(problem))
    except KeyboardInterrupt:
        sys.exit(1)
