"""The package's tables, as Django models."""

from .alert import AlertDelivery, Watch
from .audit import AuditEvent, AuditSubject
from .bulk import BulkDecision
from .counter import BacklogPeak, CounterBatch, TaskActivity
from .deadletter import DeadLetter, FailureGroup
from .effect import Effect, EffectTag, Event, Member
from .job import Attempt, Job, Tag
from .key import Key
from .progress import JobProgress
from .replay import Replay, ReplayItem, ReplayPace
from .schedule import Schedule
from .worker import LostWorker, Worker

__all__ = [
    "AlertDelivery",
    "Attempt",
    "AuditEvent",
    "AuditSubject",
    "BacklogPeak",
    "BulkDecision",
    "CounterBatch",
    "DeadLetter",
    "Effect",
    "EffectTag",
    "Event",
    "FailureGroup",
    "Job",
    "JobProgress",
    "Key",
    "LostWorker",
    "Member",
    "Replay",
    "ReplayItem",
    "ReplayPace",
    "Schedule",
    "Tag",
    "TaskActivity",
    "Watch",
    "Worker",
]
