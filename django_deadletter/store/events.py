"""Storing events, and waking the jobs that wait for them."""

from functools import partial

from django.db import OperationalError, transaction
from django.db.models.functions import Now

from ..core.timings import timings
from ..models import Event
from ..policy.recognise import recognise
from . import db, transitions, wakeups
from .db import EFFECT, EVENT, JOB, POSTGRES
from .effects import NO_WAIT_FOR_DISK
from .sets import id_set

# The most jobs that the sender wakes itself. Maintenance wakes the rest, a batch at a time.
_WOKEN_AT_ONCE = 100
_BATCH = 1000
_LOCK = "hashtextextended('django_deadletter events', 0)"
NEW_EVENTS_SQL = f"SELECT id, digest FROM {EVENT} WHERE delivered_at IS NULL"


def send(digest: str, value: str) -> bool:
    """Write an event in the caller's transaction. Return False if it has already happened."""
    connection = db.connection()
    insert = partial(
        db.query,
        f"""INSERT INTO {EVENT} (digest, value) VALUES (%(digest)s, %(value)s)
            ON CONFLICT DO NOTHING RETURNING id""",
        {"digest": digest, "value": value},
    )
    if connection.get_autocommit():
        is_new = bool(insert())
    else:
        # Under REPEATABLE READ, an event that committed after the caller's snapshot is an error.
        try:
            with transaction.atomic(connection.alias):
                is_new = bool(insert())
        except OperationalError as error:
            if not ((known := recognise(error)) and known.reason == "serialization_failure"):
                raise
            is_new = False
    if is_new and (connection.in_atomic_block or connection.get_autocommit()):
        # This only saves time. `deliver` finds the jobs that it misses.
        transaction.on_commit(
            lambda: _wake([digest], _WOKEN_AT_ONCE), connection.alias, robust=True
        )
    return is_new


def begin_waits() -> None:
    """
    Keep `deliver` from marking any event until this transaction ends.

    Call it before looking for the events of jobs that begin to wait. An event that commits just
    after that look is then delivered only once those jobs can be seen.
    """
    if db.dialect() is POSTGRES:
        db.query(f"SELECT pg_advisory_xact_lock_shared({_LOCK})", prepare=db.Prepare.IF_DEDICATED)


def deliver() -> tuple[int, bool]:
    """Wake the jobs of a batch of new events. Return how many, and whether more work is left."""
    if not (new := dict(db.query(f"{NEW_EVENTS_SQL} ORDER BY id LIMIT {_BATCH}"))):
        return 0, False
    if db.dialect() is POSTGRES:
        with db.transaction(lock_timeout=timings().connection_timeout / 20):
            db.query(f"SELECT pg_advisory_xact_lock({_LOCK})")
    with db.transaction():
        woken = _wake(list(new.values()), _BATCH)
        # Another transaction may have locked a waiting job.
        rows = [{"digest": digest} for digest in new.values()]
        awaited = {
            digest for (digest,) in db.query(f"SELECT DISTINCT event {_waiters()}", rows=rows)
        }
        done = id_set(pk for pk, digest in new.items() if digest not in awaited)
        marked = Event.objects.filter(pk__in=done).update(delivered_at=Now())
    return woken, _BATCH in (woken, marked)


def _waiters() -> str:
    sql = db.dialect()
    return f"""FROM {sql.rows(digest="text")}
        CROSS JOIN {EFFECT} AS entry {sql.indexed_by("deadletter_effect_waiting")}
        CROSS JOIN {JOB} AS job
        WHERE entry.state = 'waiting' AND {sql.matches("entry.event", "v.digest")}
            AND {sql.matches("job.id", "entry.job_id")} AND job.waits_in = entry.id"""


def _wake(digests: list[str], limit: int) -> int:
    sql = db.dialect()
    lock = "FOR NO KEY UPDATE OF job SKIP LOCKED" if sql is POSTGRES else ""
    # If a crash undoes this write, `deliver` repeats it. So it need not wait for the disk.
    is_alone = sql is POSTGRES and db.connection().get_autocommit()
    woken = db.query(
        f"""UPDATE {JOB} SET {transitions.assignments(transitions.WAKE, sql)}
            WHERE id {sql.among(f"SELECT job.id {_waiters()} LIMIT {limit} {lock}")}
            RETURNING {NO_WAIT_FOR_DISK if is_alone else 1}""",
        rows=[{"digest": digest} for digest in digests],
    )
    if woken:
        wakeups.send_on_commit()
    return len(woken)
