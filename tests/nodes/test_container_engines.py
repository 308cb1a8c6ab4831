"""What needs GPUs, sudo or apt: the agent's choices, against programs that only answer and record."""

import pytest

from tests.support.bash_agent import agent

pytestmark = pytest.mark.unit
GPU = {"nvidia-smi": ""}
PODMAN = {"docker": "echo podman version 5"}
SUDO = 'shift; [[ $1 == env ]] && shift 2; AS_ROOT=1 "$@"'


@pytest.mark.parametrize(
    ("programs", "given", "expected"),
    [
        ({"nvidia-container-runtime-hook": ""}, "", ""),
        (GPU | {"nvidia-container-runtime-hook": ""}, "", "--gpus all"),
        (GPU | {"nvidia-container-runtime-hook": ""}, "--gpus=1", "--gpus=1"),
        (GPU | {"docker": """echo '{"nvidia": {}}'"""}, "", "--runtime nvidia"),
        (GPU | PODMAN | {"nvidia-ctk": "echo nvidia.com/gpu=all"}, "", "--device nvidia.com/gpu=all"),
        (GPU | PODMAN | {"nvidia-ctk": "[[ $AS_ROOT ]]", "sudo": SUDO}, "", "--device nvidia.com/gpu=all"),
    ],
)
def test_gpus_are_asked_for_as_the_engine_wants(tmp_path, programs, given, expected):
    script = f'engine_command=(docker) options=({given}); add_gpus 1; echo "${{options[@]}}"'
    assert agent(tmp_path, {"docker": ""} | programs, script) == expected


def test_gpus_that_were_paid_for_are_not_left_out_in_silence(tmp_path):
    assert "Container Toolkit" in agent(tmp_path, GPU | {"docker": ""}, "engine_command=(docker); add_gpus 1")
    assert agent(tmp_path, {}, "engine_command=(docker); add_gpus ''; echo went on") == "went on"


INSTALLS_DOCKER = "[[ $AS_ROOT && $* != *install* ]] || { [[ ${!#} == docker.io ]] && /bin/mv packed docker; }"


@pytest.mark.parametrize(
    ("programs", "expected"),
    [
        ({"docker": "", "podman": ""}, "docker"),
        ({"docker": "[[ $AS_ROOT ]]", "sudo": SUDO}, "sudo -n docker"),
        ({"docker": "exit 1", "podman": ""}, "podman"),
        ({"docker": "echo down; exit 1"}, "docker does not answer, with or without sudo: down"),
        ({"sudo": SUDO, "apt-get": INSTALLS_DOCKER, "packed": "[[ $AS_ROOT ]]"}, "sudo -n docker"),
        ({}, "This node has no docker, which muster installs only with sudo and apt-get. Use an image that has it."),
    ],
)
def test_an_engine_is_found_or_installed(tmp_path, programs, expected):
    assert agent(tmp_path, programs, 'need_engine docker podman; echo "${engine_command[@]}"') == expected
