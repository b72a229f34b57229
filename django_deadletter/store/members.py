"""The members of gathers, and whether they have ended."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.db.models import Q, QuerySet

from ..models import Effect, Job, Member
from . import db
from .db import EFFECT, JOB, LETTER, MEMBER
from .sets import id_set

_BATCH = 500


class Tally(NamedTuple):
    """How many members are where."""

    # Those that the gather waits for, and how many of those wait for a person.
    pending: int
    held: int
    succeeded: int
    skipped: int
    failed: int
    # Whether the gather's deadline has passed, and whether a member has ended after it.
    is_due: bool
    has_late_member: bool


def add(gather_id: int, job_ids: Sequence[int]) -> None:
    db.query(
        f"""INSERT INTO {MEMBER} (gather_id, job_id)
            SELECT %(gather)s, id FROM {db.dialect().rows(id="bigint")} WHERE true
            ON CONFLICT DO NOTHING""",
        {"gather": gather_id},
        [{"id": job_id} for job_id in job_ids],
    )


def jobs_of(gather_ids: Sequence[int]) -> QuerySet[Job]:
    return Job.objects.filter(
        pk__in=Member.objects.filter(gather_id__in=gather_ids).values("job_id")
    )


def in_order(gather_id: int) -> Iterator[Job]:
    """Yield a gather's jobs in the order of their enqueueing, reading a few at a time."""
    members, after = Member.objects.filter(gather_id=gather_id).order_by("pk"), 0
    while batch := list(members.filter(pk__gt=after).values_list("pk", "job_id")[:_BATCH]):
        jobs, after = Job.objects.in_bulk([job_id for _, job_id in batch]), batch[-1][0]
        yield from (jobs[job_id] for _, job_id in batch if job_id in jobs)


def is_pending_sql(accepts_dead: str) -> str:
    """Return the condition that the row `job` has not ended, as far as a gather is concerned."""
    return f"""(job.finished_at IS NULL OR job.state = 'dead' AND (
        SELECT state = 'replaying' OR state = 'open' AND NOT {accepts_dead}
        FROM {LETTER} WHERE job_id = job.id
    ))"""


def last_pending(gather_id: int, accepts_dead: bool) -> int | None:
    """Return the newest member that has not ended. It tends to end last, so few are read."""
    found = db.query(
        f"""SELECT job_id FROM {MEMBER} AS member WHERE gather_id = %(gather)s AND (
                SELECT {is_pending_sql("%(accepts_dead)s")} FROM {JOB} AS job
                WHERE job.id = member.job_id
            ) ORDER BY gather_id DESC, id DESC LIMIT 1""",
        {"gather": gather_id, "accepts_dead": accepts_dead},
    )
    return found[0][0] if found else None


def tally(gather_id: int) -> Tally:
    """Count a gather's members in one snapshot. One whose job is gone has failed."""
    sql = db.dialect()
    pending = f"job.id IS NOT NULL AND {is_pending_sql('accepts_dead')}"
    [(total, waiting, held, succeeded, skipped, is_due, is_late)] = db.query(
        f"""SELECT count(member.id), count(*) FILTER (WHERE {pending}),
                count(*) FILTER (WHERE job.state = 'dead' AND {pending}),
                count(*) FILTER (WHERE job.state = 'succeeded'),
                count(*) FILTER (WHERE job.state = 'skipped'),
                max(due_at) <= {sql.epoch(sql.now)},
                {sql.epoch("max(job.finished_at)")} > max(due_at)
            FROM {EFFECT} AS gather LEFT JOIN {MEMBER} AS member ON gather_id = gather.id
            LEFT JOIN {JOB} AS job ON job.id = member.job_id
            WHERE gather.id = %(gather)s""",
        {"gather": gather_id},
    )
    failed = total - waiting - succeeded - skipped
    return Tally(waiting, held, succeeded, skipped, failed, bool(is_due), bool(is_late))


def with_ancestors(job_id: int) -> QuerySet[Job]:
    """Return a job, the jobs whose gathers wait for it, those that wait for them, and so on."""
    found, newest = {job_id}, {job_id}
    while newest:
        gathers = Member.objects.filter(job_id__in=id_set(newest)).values("gather_id")
        waiting = Effect.objects.filter(pk__in=gathers, state=Effect.State.WAITING)
        newest = set(waiting.values_list("job_id", flat=True)) - found
        found |= newest
    return Job.objects.filter(Q(finished_at=None) | Q(state="dead"), pk__in=id_set(found))
