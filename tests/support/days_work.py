"""A day on any cloud: a job with artifacts, a further one on a GPU, and a teardown."""

from tests.support.lab import eventually

_TRAIN = "mkdir -p out; echo model > out/model; echo trained"
_TRIAL = 'mkdir out; echo "$(cat "$MUSTER_WORKDIR/out/model") on $CUDA_VISIBLE_DEVICES" > out/score'


def work_a_day(lab, artifacts=None):
    """Runs it on train.yaml, whose one node has a GPU. The caller then checks that nothing is left."""
    lab.write("work/job.sh", _TRAIN)
    lab.edit(workdir="work", run="bash job.sh", artifacts={"out": "results"} | (artifacts or {}))
    lab.apply()
    lab.write("work/trial.sh", _TRIAL)
    lab.run("submit", "train", "--gpus", "1", "-d", "--", "bash", "trial.sh")
    (lab.project / "work/trial.sh").unlink()
    eventually(lambda: lab.json("jobs", "train")["jobs"][1]["status"] == "succeeded")

    assert "train is complete" in lab.apply("--down").out
    results = lab.project / "results"
    assert ((results / "model").read_text(), (results / "job-2/score").read_text()) == ("model\n", "model on 0\n")
    assert lab.planned() == {} and lab.findings(code=0) == set()
    assert lab.run("logs", "train", "--job", "1").by_rank() == {0: ["trained"]}
