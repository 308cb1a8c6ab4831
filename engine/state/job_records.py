"""A job's record in the store: `jobs/NUMBER.json`, beside the cluster's document and outside its lock."""

from muster.engine.state import documents
from muster.engine.state.model import Job, StartedJob
from muster.schemas.diagnostics import MusterError
from muster.schemas.spec import Value

FORMAT_VERSION = 1


class _Record(Value, frozen=True):
    format_version: int
    job: Job


def item_of(job: StartedJob) -> str:
    return f"jobs/{job.number}.json"


def encode(job: Job) -> bytes:
    return documents.encode(_Record(FORMAT_VERSION, job))


def decode(content: bytes | None, started: StartedJob, file: str) -> Job | None:
    """Returns this job's record, or None if it is missing, damaged or another job's. The nodes know the status too."""
    try:
        job = documents.decode(content or b"", _Record, newest=FORMAT_VERSION, file=file, what="job", fix="").job
    except documents.TooNew:
        raise
    except MusterError:
        return None
    return job if job.as_started() == started else None
