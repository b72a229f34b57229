from .audit import AuditEvent, AuditSubject
from .deadletter import DeadLetter
from .job import Attempt, Job
from .key import Key
from .replay import Replay, ReplayItem, ReplayPace
from .worker import Worker

__all__ = [
    "Attempt",
    "AuditEvent",
    "AuditSubject",
    "DeadLetter",
    "Job",
    "Key",
    "Replay",
    "ReplayItem",
    "ReplayPace",
    "Worker",
]
