"""The queued jobs that wait for another system's worker, and when each was last sent."""

from collections.abc import Collection
from datetime import UTC, datetime

from django.db.models.functions import Now

from ...core.timings import timings
from ...models import Job
from ...models.base import as_local
from .. import db
from ..db import JOB, QUEUED_INDEX

UNSENT = "(sent_at IS NULL OR sent_at < state_changed_at)"


def _due_sql() -> str:
    """Return the condition that a job of the parameter `source` is due to be sent."""
    # Each further send waits as long as the job has already, so that a long backlog in the broker
    # is not filled with copies.
    sql = db.dialect()
    age, waited = sql.age("sent_at"), f"{sql.epoch('sent_at')} - {sql.epoch('state_changed_at')}"
    return f"""state = 'queued' AND is_brokered = true AND source = %(source)s AND (
        {UNSENT}
        OR {age} > {timings().message_lost} AND {age} > {waited}
        OR {age} > {timings().longest_resend_delay}
    )"""


def any_due(source: str) -> bool:
    statement = f"""SELECT 1 FROM {JOB} {db.dialect().indexed_by(QUEUED_INDEX)}
        WHERE {_due_sql()} LIMIT 1"""
    return bool(db.query(statement, {"source": source}))


def take(source: str, limit: int) -> list[int]:
    """Return the ids of jobs to send, and mark them as sent so that nobody else sends them."""
    sql = db.dialect()
    due = f"""SELECT id FROM {JOB} {sql.indexed_by(QUEUED_INDEX)} WHERE {_due_sql()}
        ORDER BY coalesce(sent_at < state_changed_at, false), id
        LIMIT {limit:d} {sql.skip_locked}"""
    with db.transaction():
        ids = [job_id for (job_id,) in db.query(due, {"source": source})]
        Job.objects.filter(pk__in=ids).update(sent_at=Now())
    return ids


def put_back(refused: Collection[int], untried: Collection[int]) -> None:
    """Make unsent jobs due again. The refused go last, so that they cannot delay the others."""
    with db.transaction():
        Job.objects.filter(pk__in=untried).update(sent_at=None)
        Job.objects.filter(pk__in=refused).update(sent_at=as_local(datetime.fromtimestamp(0, UTC)))
