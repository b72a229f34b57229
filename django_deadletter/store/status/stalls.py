"""What the health check reads. Each query follows a state's index, and none takes a lock."""

import math
from collections import defaultdict
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from django.db.models import BooleanField
from django.db.models.expressions import RawSQL
from django.db.models.functions import Now

from ...core.conf import config
from ...models import Job, Key, Watch, Worker
from ...models.job import FINISHED_SQL
from ...policy import keys
from .. import alerts, db, pauses, task_names
from ..brokered import outbox
from ..db import EFFECT, JOB, KEY, QUEUED_INDEX, WORKER
from ..picking import heads

# How many jobs `long_waits` reads at the head of each priority of each queue.
_HEAD = 200


class LongWait(NamedTuple):
    """Queued jobs of one task and priority, and the longest that one has waited."""

    task: str
    priority: int
    jobs: int
    seconds: float


def live_workers() -> list[Worker]:
    alive = RawSQL(f"{db.dialect().age('heartbeat_at')} <= lease", [], BooleanField())
    return list(Worker.objects.filter(alive))


def queues_with_work() -> list[str]:
    queues = heads.queues_table(db.dialect(), every_queue=True)
    rows = db.query(f"WITH RECURSIVE {queues} SELECT name FROM queues WHERE name IS NOT NULL")
    return [name for (name,) in rows]


def any_finished(queue: str, workers: Collection[str], within: float) -> bool:
    """Return whether a job of this queue, or any job of these workers, has finished lately."""
    sql = db.dialect()
    statement = f"""WITH RECURSIVE {task_names.table_sql(JOB, FINISHED_SQL)}
        SELECT 1 FROM names WHERE (
            SELECT id FROM {JOB} WHERE {FINISHED_SQL} AND task = names.task
                AND finished_at > {sql.after(f"{-within}")}
                AND (queue = %(queue)s OR worker IN (SELECT name FROM {sql.rows(name="text")}))
            ORDER BY finished_at DESC LIMIT 1
        ) IS NOT NULL LIMIT 1"""
    return bool(db.query(statement, {"queue": queue}, [{"name": name} for name in workers]))


def waiting(queue: str) -> tuple[int, float, float]:
    """Return a queue's count of queued jobs, the longest due and the longest unchanged."""
    sql = db.dialect()
    count, due, enqueued, untouched = db.query(
        f"""SELECT count(*), {sql.age("min(run_at)")}, {sql.age("min(enqueued_at)")},
                {sql.age("min(state_changed_at)")}
            FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
            WHERE state = 'queued' AND is_brokered = false AND queue = %(queue)s
                AND {_not_paused()}""",
        {"queue": queue},
    )[0]
    # A job may be enqueued for a time that is long past.
    return (count, min(due, enqueued), untouched) if count else (0, 0.0, 0.0)


def long_waits(longer_than: float) -> dict[str, list[LongWait]]:
    """
    Return by queue the jobs that have been queued for this long, and were not paused meanwhile.

    It reads only the head of each priority, which is claimed first and so has the longest waits.
    """
    sql = db.dialect()
    queued = f"""FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
        WHERE state = 'queued' AND is_brokered = false AND queue = name"""
    highest = "ORDER BY priority DESC LIMIT 1"
    # With `priority = level`, the planner might walk the whole table in the order of its ids.
    head = f"""SELECT id {queued} AND priority <= level
        AND task NOT IN {pauses.names_sql(Key.Kind.TASK_PAUSE)}
        ORDER BY priority DESC, id LIMIT {_HEAD}"""
    # Each step of `levels` finds a queue's next priority, without reading the jobs in between.
    # The age is computed, or the planner may expect few old jobs and read the whole table for them.
    statement = f"""WITH RECURSIVE {heads.queues_table(sql, every_queue=True)},
        levels(name, level) AS (
            SELECT name, (SELECT priority {queued} {highest}) FROM queues
            WHERE name NOT IN {pauses.names_sql(Key.Kind.QUEUE_PAUSE)}
            UNION ALL
            SELECT name, (SELECT priority {queued} AND priority < level {highest}) FROM levels
            WHERE level IS NOT NULL
        )
        SELECT name, job.task, level, count(*), {sql.age("min(job.state_changed_at)")}
        FROM levels CROSS JOIN {JOB} AS job
        WHERE job.id {sql.among(head)} AND job.priority BETWEEN level AND level
            AND {sql.age("job.state_changed_at")} > {longer_than}
        GROUP BY name, job.task, level"""
    # PostgreSQL expects thousands of levels, and would spend a second on compiling the query.
    with db.for_large_joins(parallel=False):
        rows = db.query(statement)
    found, since_pause = defaultdict(list), cache(_since_pause)
    for queue, task, priority, jobs, queued_for in rows:
        if (seconds := min(queued_for, since_pause(queue, task))) > longer_than:
            found[queue].append(LongWait(task, priority, jobs, seconds))
    return found


def _since_pause(queue: str, task: str) -> float:
    """
    Return the seconds since a pause of this queue or task last ended, or infinity.

    A job that no worker claimed during the pause was never blocked, so its own times do not tell.
    """
    sql = db.dialect()
    # A pause ends at `paused_until`, or with the last write of its row.
    rows = db.query(
        f"""SELECT {sql.age("used_at")}, {sql.epoch(sql.now)} - paused_until FROM {KEY}
            WHERE digest IN (%(queue)s, %(task)s)""",
        {
            "queue": keys.flow_digest(Key.Kind.QUEUE_PAUSE, queue, ""),
            "task": keys.flow_digest(Key.Kind.TASK_PAUSE, task, ""),
        },
    )
    return min((float(age) for row in rows for age in row if age is not None), default=math.inf)


def overdue(longer_than: float) -> list[tuple[str, int, float]]:
    """Return by queue how many jobs should have been queued by now, and the longest delay."""
    sql = db.dialect()
    cutoff = sql.after(f"{-longer_than}")
    # While a job waits for other jobs, its `run_at` is only when maintenance looks at it next.
    gather = f"SELECT {sql.from_epoch('due_at')} FROM {EFFECT} WHERE id = waits_in"
    due_at = f"CASE WHEN waits_for IS NULL THEN run_at ELSE ({gather}) END"
    by_state = (
        f"""SELECT queue, {due_at} AS due_at FROM {JOB} {sql.indexed_by(f"deadletter_job_{state}")}
            WHERE state = '{state}' AND run_at < {cutoff} AND state_changed_at < {cutoff}
                AND {_not_paused()}"""
        for state in ("scheduled", "waiting")
    )
    return db.query(
        f"""SELECT queue, count(*), {sql.age("min(due_at)")}
            FROM ({" UNION ALL ".join(by_state)}) AS due WHERE due_at < {cutoff} GROUP BY queue"""
    )


def abandoned(longer_than: float) -> list[tuple[str, int, float]]:
    """Return by queue how many running jobs have no lease, and the longest time without one."""
    sql = db.dialect()
    ended = f"coalesce({sql.age('heartbeat_at')} - lease, {sql.age('state_changed_at')})"
    return db.query(
        f"""SELECT queue, count(*), max({ended}) FROM {JOB} LEFT JOIN {WORKER} ON name = worker
            WHERE state = 'running' AND {ended} > {longer_than} GROUP BY queue"""
    )


def undelivered(longer_than: float) -> list[tuple[str, int, float, int]]:
    """Return by queue the count of queued brokered jobs, the longest wait and the unsent."""
    sql = db.dialect()
    return db.query(
        f"""SELECT queue, count(*), {sql.age("min(state_changed_at)")},
                count(*) FILTER (WHERE {outbox.UNSENT})
            FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
            WHERE state = 'queued' AND is_brokered = true AND {_not_paused()}
                AND state_changed_at < {sql.after(f"{-longer_than}")}
            GROUP BY queue"""
    )


def awaited(longer_than: float) -> list[tuple[str, str, str, float]]:
    """
    Return queue, task, overrides and age of running brokered jobs that others wait for.

    Those are the jobs of a replay, and those that hold an ordering key or a limit.
    """
    age = db.dialect().age("state_changed_at")
    return db.query(
        f"""SELECT queue, task, overrides, {age} FROM {JOB}
            WHERE state = 'running' AND is_brokered AND {age} > {longer_than}
                AND (replays > 0 OR order_digest <> '' OR limit_digest <> '')"""
    )


def note_reap() -> None:
    """Record that `deadletter reap` has run."""
    alerts.move_watch("maintenance", "reap", config().STALL_AFTER, urgent=True)


def was_reaped_lately() -> bool:
    """Return whether `deadletter reap` has run within STALL_AFTER."""
    return Watch.objects.filter(topic="maintenance", quiet_until__gt=Now()).exists()


def still_running(job_ids: Collection[int]) -> dict[str, list[int]]:
    """Return by queue the ids of those of these jobs that are running."""
    by_queue = defaultdict(list)
    jobs = Job.objects.filter(pk__in=job_ids, state=Job.State.RUNNING)
    for queue, job_id in jobs.values_list("queue", "pk"):
        by_queue[queue].append(job_id)
    return by_queue


def _not_paused() -> str:
    """
    Return the condition that a job is not paused.

    Its state does not tell, because only a claim blocks a paused job, and its workers may be
    stopped.
    """
    return f"""queue NOT IN {pauses.names_sql(Key.Kind.QUEUE_PAUSE)}
        AND task NOT IN {pauses.names_sql(Key.Kind.TASK_PAUSE)}"""
