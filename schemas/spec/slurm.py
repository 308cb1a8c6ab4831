"""What a spec asks of Slurm alone."""

from muster.schemas.spec.value import Value

SLURM = "slurm"


class SlurmSettings(Value, frozen=True):
    sbatch_options: dict[str, str | None] = {}  # by long name; None is an option that takes no value
    cpu_partition: str | None = None  # for a spec with no GPUs that names no partition
    workdir: str | None = None  # the shared folder in which the cluster's home is made
    container_runtime: str | None = None
    save_seconds: int | None = None  # how long before its time limit the job gets TERM
    outlasts_job: bool = False  # the spec says `teardown: never`, which is not the default here
    nodes: int = 0  # of the allocation, which a resolved spec counts as one machine
