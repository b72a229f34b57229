"""Reading how far a job has come, as its handler has said with `set_progress`."""

from ..store import progress
from ..store.progress import Progress
from ..store.sets import can_be_id


def get_progress(job_id: str | int | None) -> Progress | None:
    """Return a job's latest progress, or None if it has set none or there is no such job."""
    try:
        pk = int(job_id or "")
    except ValueError:  # It may come from a request, or from another backend.
        return None
    return progress.of_jobs([pk]).get(pk) if can_be_id(pk) else None
