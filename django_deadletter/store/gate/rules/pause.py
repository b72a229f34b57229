"""The rules of a paused task and a paused queue."""

import math

from ... import db
from ...db import KEY
from .base import LockedKey


class PauseKey(LockedKey):
    """
    Lets no job pass until a person resumes it or its time is up. No job ever holds it.

    It uses `task` (the name of the task or the queue), `paused_at`, `paused_until` (null for a
    pause with no end) and `note` (the person's reason).
    """

    def room(self, now: float) -> float:
        is_paused = self.row.paused_at is not None and now < (self.row.paused_until or math.inf)
        return 0 if is_paused else math.inf

    def take(self, job_id: int, now: float) -> None:
        pass

    def opens_at(self, now: float) -> float:
        until = self.row.paused_until
        return until if until and until > now else math.inf


class TaskPauseKey(PauseKey):
    reason = "its task is paused"

    def backlog(self) -> tuple[str, str]:
        return "task", self.task


class QueuePauseKey(PauseKey):
    reason = "its queue is paused"

    def backlog(self) -> tuple[str, str]:
        return "queue", self.task


def all_in_force_sql() -> str:
    """Return a query for the kind, name and digest of each pause in force."""
    return f"""SELECT kind, task, digest FROM {KEY}
        WHERE kind IN ('task_pause', 'queue_pause') AND {in_force_sql()}"""


def in_force_sql() -> str:
    """Return the condition that a pause's row is in force, as `PauseKey.room` has it."""
    sql = db.dialect()
    now = sql.epoch(sql.now)
    return f"paused_at IS NOT NULL AND (paused_until IS NULL OR paused_until > {now})"
