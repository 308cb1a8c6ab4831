"""Which lines of a failed job's logs its summary quotes."""

import pytest

from muster.engine.jobs.failures import explanation

pytestmark = pytest.mark.unit


def traceback(error, label=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "    step()", error]
    return [f"{label}{line}" for line in lines]


def torchruns_report(rank):
    frames = [f'  File "torch/distributed/run.py", line {number}, in run' for number in range(110)]
    report = [
        "train.py FAILED",
        "Root Cause (first observed failure):",
        "[0]:",
        f"  rank      : {rank} (local_rank: 0)",
    ]
    launcher = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
    return ["Traceback (most recent call last):", *frames, launcher, *report, "=" * 60]


RESET = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"


def test_the_error_of_the_rank_that_torchrun_blames_comes_without_the_lines_of_others():
    own, other = traceback("KeyError: 'lr'", "[rank1]: "), traceback("ValueError: later", "[rank0]: ")
    mixed = [line for pair in zip(own, other, strict=True) for line in pair]
    quoted = explanation(["\n".join([*mixed, *torchruns_report(1)])], 0).split("\n")
    assert quoted[1:6] == [*own, "..."] and len(quoted) == 11


def test_a_broken_connection_is_not_taken_for_the_cause():
    log = [*traceback("torch.OutOfMemoryError: CUDA out of memory"), *traceback(RESET), *torchruns_report(0)]
    assert "OutOfMemoryError" in explanation(["\n".join(log)], 0)


def test_a_rank_that_ended_first_but_only_lost_its_peer_leads_to_that_peers_error():
    logs = ["\n".join([*traceback(error), *torchruns_report(0)]) for error in (RESET, "KeyError: 'lr'")]
    said = explanation(logs, 0)
    assert said.startswith(" Rank 1 has this error:") and "KeyError: 'lr'" in said


@pytest.mark.parametrize("end", [["Segmentation fault"], traceback("KeyError: 'lr'")])
def test_a_log_that_ends_with_its_cause_is_quoted_as_it_is(end):
    lines = [*map(str, range(50)), *end]
    assert explanation(["\n".join(lines)], 0) == " Its last lines:\n" + "\n".join(lines[-20:])


def test_an_empty_log_adds_nothing():
    assert explanation([""], 0) == explanation([], 0) == ""
