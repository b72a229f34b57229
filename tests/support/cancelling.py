"""Cancelling one job, with no person and no audit entry."""

from django_deadletter.execution import cancelling
from django_deadletter.models import Job
from django_deadletter.store import db


def cancel(job_id, reason):
    """Return the job's new state, or None if it had ended. A running job is only marked."""
    job = Job.objects.filter(pk=job_id)
    with db.transaction():
        return job.get().state if cancelling.cancel_locked(cancelling.lock(job), reason) else None
