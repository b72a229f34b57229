from .alert import Delivery, Watch
from .audit import AuditEvent, AuditSubject
from .counter import Tally
from .deadletter import DeadLetter, FailureGroup
from .effect import Effect
from .job import Attempt, Job, Tag
from .key import Key
from .replay import Replay, ReplayItem, ReplayPace
from .schedule import Schedule
from .worker import Worker

__all__ = [
    "Attempt",
    "AuditEvent",
    "AuditSubject",
    "DeadLetter",
    "Delivery",
    "Effect",
    "FailureGroup",
    "Job",
    "Key",
    "Replay",
    "ReplayItem",
    "ReplayPace",
    "Schedule",
    "Tag",
    "Tally",
    "Watch",
    "Worker",
]
