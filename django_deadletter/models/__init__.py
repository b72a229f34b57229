from .audit import AuditEvent
from .deadletter import DeadLetter
from .job import Attempt, Job
from .key import Key
from .replay import Replay, ReplayItem
from .worker import Worker

__all__ = ["Attempt", "AuditEvent", "DeadLetter", "Job", "Key", "Replay", "ReplayItem", "Worker"]
