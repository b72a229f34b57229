from .audit import AuditEvent, AuditSubject
from .deadletter import DeadLetter
from .effect import Effect
from .job import Attempt, Job
from .key import Key
from .replay import Replay, ReplayItem, ReplayPace
from .worker import Worker

__all__ = [
    "Attempt",
    "AuditEvent",
    "AuditSubject",
    "DeadLetter",
    "Effect",
    "Job",
    "Key",
    "Replay",
    "ReplayItem",
    "ReplayPace",
    "Worker",
]
