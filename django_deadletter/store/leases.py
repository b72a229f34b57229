"""Workers' leases: one heartbeat row each."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import NamedTuple

import msgspec
from django.db.models import QuerySet
from django.db.models.functions import Now

from ..core.conf import config
from ..core.records import SlotState
from ..models import LostWorker, Worker
from . import db
from .db import JOB, WORKER

_LOST_KEPT = timedelta(days=1)


class Lost(NamedTuple):
    """A worker whose lease has ended."""

    name: str
    code_version: str
    # Seconds since its last heartbeat.
    silent_for: float


def renew(
    name: str, queues: Collection[str], slots: Sequence[SlotState], after_outage: bool
) -> None:
    """Write a worker's heartbeat, and make its row again if it was reaped while frozen."""
    sql = db.dialect()
    cut_off = f"%(after_outage)s OR {sql.age(f'{WORKER}.heartbeat_at')} > {WORKER}.lease / 2"
    db.query(
        f"""INSERT INTO {WORKER}
                (name, code_version, lease, queues, slots, started_at, heartbeat_at, recovered_at)
            VALUES (%(name)s, %(code_version)s, %(lease)s, %(queues)s, %(slots)s,
                {sql.now}, {sql.now}, CASE WHEN %(after_outage)s THEN {sql.now} END)
            ON CONFLICT (name) DO UPDATE SET heartbeat_at = {sql.now}, slots = excluded.slots,
                recovered_at = CASE WHEN {cut_off} THEN {sql.now} ELSE {WORKER}.recovered_at END""",
        {
            "name": name,
            "code_version": config().CODE_VERSION,
            "lease": config().LEASE,
            "queues": msgspec.json.encode(sorted(queues)).decode(),
            "slots": msgspec.json.encode(slots).decode(),
            "after_outage": after_outage,
        },
    )


def end(name: str) -> None:
    Worker.objects.filter(name=name).delete()


def _expired() -> str:
    """Return the condition that a lease has ended. A restart of PostgreSQL extends them all."""
    sql = db.dialect()
    expired = f"{sql.age('heartbeat_at')} > lease"
    if sql is db.POSTGRES:
        expired += f" AND {sql.age('pg_postmaster_start_time()')} > lease"
    return expired


def lost() -> list[Lost]:
    return [Lost(*row) for row in db.query(lost_sql())]


def lost_sql() -> str:
    """Return a query for the workers whose lease has ended, or who hold jobs without one."""
    return f"""SELECT name, code_version, {db.dialect().age("heartbeat_at")}
        FROM {WORKER} WHERE {_expired()}
        UNION SELECT worker, '', 0 FROM {JOB}
        WHERE state = 'running' AND worker NOT IN (SELECT name FROM {WORKER})"""


def end_if_expired(name: str, job_ids: Sequence[int]) -> bool:
    """
    End an expired lease and record the loss. Return False if the worker has come back instead.

    Once the lease is ended, the worker's next heartbeat waits for the caller's transaction.
    """
    # A bridge has a lease for each job, and is no worker of ours.
    ours = Worker.objects.filter(name=name)
    facts = ours.values("name", "code_version", "started_at", "heartbeat_at").first()
    statement = f"DELETE FROM {WORKER} WHERE name = %(name)s AND {_expired()} RETURNING name"
    if db.query(statement, {"name": name}) and facts:
        old = LostWorker.objects.filter(reaped_at__lt=Now() - _LOST_KEPT)
        # Reapers that work side by side must not wait for each other here.
        old.filter(pk__in=old.select_for_update(skip_locked=True).values("pk")).delete()
        LostWorker.objects.create(jobs=sorted(job_ids), **facts)
    return not db.query(f"SELECT 1 FROM {WORKER} WHERE name = %(name)s", {"name": name})


def lost_lately() -> QuerySet[LostWorker]:
    """Return the workers that were reaped within a day, the latest first."""
    return LostWorker.objects.filter(reaped_at__gte=Now() - _LOST_KEPT).order_by("-pk")


def is_steady(name: str) -> bool:
    """Return whether a worker's heartbeats have been getting through for a whole lease."""
    sql = db.dialect()
    statement = f"""SELECT 1 FROM {WORKER}
        WHERE name = %(name)s AND {sql.age("heartbeat_at")} <= lease / 2
            AND (recovered_at IS NULL OR {sql.age("recovered_at")} > lease)"""
    return bool(db.query(statement, {"name": name}))


def any_unproven(name: str, queues: Collection[str]) -> bool:
    """Return whether a worker holds jobs and has sent no heartbeat since `name` started."""
    statement = f"""SELECT 1 FROM {JOB} WHERE state = 'running' AND {db.in_queues(queues)}
        AND worker NOT IN (
            SELECT name FROM {WORKER} WHERE NOT ({_expired()})
                AND heartbeat_at >= (SELECT started_at FROM {WORKER} WHERE name = %(name)s)
        ) LIMIT 1"""
    return bool(db.query(statement, {"name": name}, db.queue_rows(queues)))


def neighbours(name: str, job_id: int) -> int | None:
    """
    Return how many other jobs ran in a job's process at its worker's last heartbeat.

    Return None if the worker runs one job in each process, or has no lease.
    """
    stored = Worker.objects.filter(name=name).values_list("slots", flat=True).first()
    slots = msgspec.convert(stored or [], list[SlotState])
    # A slot is named "<child>.<thread>".
    handlers = [
        (*slot.name.rsplit(".", 1), slot.job_id) for slot in slots if slot.name[0].isdigit()
    ]
    if all(thread == "0" for _, thread, _ in handlers):
        return None
    # A job that began after the heartbeat may be in any child, so the busiest one is counted.
    own = {child for child, _, running in handlers if running == job_id}
    busy = Counter(child for child, _, running in handlers if running not in (None, job_id))
    return max((busy[child] for child in own or busy), default=0)
