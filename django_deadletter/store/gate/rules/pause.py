"""The rules of a paused task, queue or service."""

import math

from ....core.records import Claim
from ... import db
from ...db import KEY
from .base import LockedKey


class PauseKey(LockedKey):
    """
    Lets no job pass until a person resumes it or its time is up. No job ever holds it.

    It uses `task` (the name of what is paused), `paused_at`, `paused_until` (null for a
    pause with no end) and `note` (the person's reason).
    """

    def room(self, now: float) -> float:
        is_paused = self.row.paused_at is not None and now < (self.row.paused_until or math.inf)
        return 0 if is_paused else math.inf

    def take(self, claim: Claim, now: float) -> None:
        pass

    def opens_at(self, now: float) -> float:
        until = self.row.paused_until
        return until if until and until > now else math.inf


class TaskPauseKey(PauseKey):
    reason = "its task is paused"


class QueuePauseKey(PauseKey):
    reason = "its queue is paused"


class ServicePauseKey(PauseKey):
    reason = "a service that it uses is paused"


def all_in_force_sql() -> str:
    """Return a query for the kind and name of each pause and each outage in force."""
    return f"""SELECT kind, task FROM {KEY} WHERE paused_at IS NOT NULL
        AND kind IN ('task_pause', 'queue_pause', 'service_pause', 'outage', 'service_outage')
        AND (kind IN ('outage', 'service_outage') OR {in_force_sql()})"""


def in_force_sql() -> str:
    """Return the condition that a pause's row is in force, as `PauseKey.room` has it."""
    sql = db.dialect()
    now = sql.epoch(sql.now)
    return f"paused_at IS NOT NULL AND (paused_until IS NULL OR paused_until > {now})"
