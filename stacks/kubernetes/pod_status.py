"""What a pod's status means: it waits, runs, has autostopped, or is lost, and why."""

import re
from typing import NamedTuple

from muster.schemas.diagnostics import listed
from muster.stacks.kubernetes import names
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.records import without_records

_FAILED_PULL = ("ErrImagePull", "ImagePullBackOff")
_PULL_ERRORS = (*_FAILED_PULL, "ErrImageNeverPull", "InvalidImageName")
_START_ERRORS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "CrashLoopBackOff")
# The kubelet tries again, and after these it may well succeed.
_PASSING = re.compile(
    r"(?i)QPS exceeded|too ?many ?requests|time(d )?out|deadline exceeded|context canceled|connection reset"
    r"|unexpected EOF|failed to reserve container name|\b50[0234] "
)
_IMAGE_FIX = "Use an image with bash, tar, gzip and glibc, as those based on Debian or Ubuntu are."
_MEMORY_FIX = "Raise resources.memory. What is in /dev/shm counts too."


class Loss(NamedTuple):
    """Why a pod will never run again. `fault` completes "it was", and `cause` is a sentence."""

    fault: str
    cause: str
    fix: str = "Apply again."
    is_of_pull: bool = False  # the registry was asked, and the kubelet will ask again

    @property
    def is_for_lack_of_room(self) -> bool:
        return self.fault in ("preempted", "evicted")


def _node_container(pod: Manifest) -> Manifest:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((status for status in statuses if status["name"] == names.CONTAINER), {})


def _condition(pod: Manifest, kind: str, status: str) -> Manifest:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), {})


def is_running(pod: Manifest) -> bool:
    return "running" in _node_container(pod).get("state", {}) and bool(pod["status"].get("podIP"))


def has_autostopped(pod: Manifest) -> bool:
    return bool(_node_container(pod).get("state", {}).get("terminated", {}).get("exitCode") == 0)


def termination_message(pod: Manifest) -> str:
    states = (_node_container(pod).get(which, {}) for which in ("lastState", "state"))
    return "\n".join(state.get("terminated", {}).get("message", "") for state in states)


def has_ended(pod: Manifest) -> bool:
    """Whether it holds no resources any more."""
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def is_scheduled(pod: Manifest) -> bool:
    return bool(pod["spec"].get("nodeName"))


def loss_of(pod: Manifest) -> Loss | None:
    status, container = pod.get("status", {}), _node_container(pod)
    disruption = _condition(pod, "DisruptionTarget", "True")
    if disruption and (pod["metadata"].get("deletionTimestamp") or has_ended(pod)):  # until then it may be called off
        fault = "preempted" if "Preempt" in disruption.get("reason", "") else "evicted"
        return Loss(fault, f"The pod was {fault}: {disruption.get('message', 'no reason was given')}")
    if status.get("reason") == "Evicted":
        return Loss("evicted", f"The pod was evicted: {status.get('message', '').strip()}")
    if pod["metadata"].get("deletionTimestamp"):
        return Loss("deleted", "The pod was deleted.")
    if container.get("restartCount"):
        return Loss("edited", "The pod's image was edited, which restarted its container.")
    for first in status.get("initContainerStatuses", ()) if has_ended(pod) and not container.get("containerID") else ():
        if (ended := first.get("state", {}).get("terminated", {})).get("exitCode"):
            cause = f"Its init container {first['name']} exited {ended['exitCode']}. {ended.get('message', '')}"
            return Loss("unable to start", cause.strip(), "Check pod_config.")
    if (ended := container.get("state", {}).get("terminated")) and not status.get("reason"):
        return _loss_of_container(ended, pod)
    if has_ended(pod):
        return Loss("ended", f"The pod has ended: {status.get('reason', 'it failed')}. {status.get('message', '')}")
    return _failure_to_start(pod)


def _loss_of_container(ended: Manifest, pod: Manifest) -> Loss:
    said = " ".join(without_records(ended.get("message", "")).split())[-400:]
    if ended.get("reason") == "OOMKilled":
        return Loss("killed for lack of memory", "The pod ran out of memory, and was killed (OOMKilled).", _MEMORY_FIX)
    if '"bash": executable file not found' in said:
        said = "The image has no bash on its PATH."
    elif "exec format error" in said:
        said = "The image is for another kind of processor."
    if said.startswith("The image"):
        return Loss("unable to start", f"{pod['spec']['containers'][0]['image']} cannot be a node. {said}", _IMAGE_FIX)
    return Loss("ended", f"The pod's container exited {ended.get('exitCode')}. {said}".rstrip())


def _waiting_states(pod: Manifest) -> list[Manifest]:
    status = pod.get("status", {})
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return [waiting for each in statuses if (waiting := each.get("state", {}).get("waiting"))]


def has_failed_to_pull(pod: Manifest) -> bool:
    """Whether the last pull failed. The status still says so while the kubelet pulls again."""
    return any(waiting.get("reason") in _FAILED_PULL for waiting in _waiting_states(pod))


def pull_secrets(pod: Manifest) -> list[str]:
    return [secret["name"] for secret in pod["spec"].get("imagePullSecrets", ()) if secret.get("name")]


def _failure_to_start(pod: Manifest) -> Loss | None:
    for waiting in () if is_running(pod) else _waiting_states(pod):
        reason, message = waiting.get("reason"), waiting.get("message", "")
        # An older kubelet's back-off does not repeat the cause, which has been judged before.
        is_bare_back_off = reason == "ImagePullBackOff" and "ErrImagePull" not in message
        if reason in _PULL_ERRORS and not (_PASSING.search(message) or is_bare_back_off):
            fix = "Check the image's name. For a private one, name a secret in pod_config's imagePullSecrets."
            if secrets := pull_secrets(pod):
                fix = f"Check the image's name, and that the namespace has its login in the secret {listed(secrets)}."
            cause = f"The image cannot be pulled ({reason}): {message}"
            return Loss("unable to start", cause, fix, is_of_pull=reason in _FAILED_PULL)
        if reason in _START_ERRORS and not _PASSING.search(message):
            return Loss("unable to start", f"A container cannot start ({reason}): {message}", "Check pod_config.")
    return None


def running_init_container(pod: Manifest) -> str | None:
    running = [each for each in pod["status"].get("initContainerStatuses", ()) if "running" in each.get("state", {})]
    return str(running[-1]["name"]) if running else None


def why_waiting(pod: Manifest) -> str | None:
    """Returns the scheduler's or the kubelet's own reason. None while the pod is only being started."""
    if gates := [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]:
        queue = pod["metadata"].get("labels", {}).get("kueue.x-k8s.io/queue-name")
        return f"the queue {queue} has not admitted it" if queue else f"it is held by {', '.join(gates)}"
    if not is_scheduled(pod):
        message = _condition(pod, "PodScheduled", "False").get("message", "no scheduler has looked at it yet")
        return str(re.split(r" (?:no new claims to deallocate, )?preemption: ", message)[0])
    return next((str(waiting["message"]) for waiting in _waiting_states(pod) if waiting.get("message")), None)
