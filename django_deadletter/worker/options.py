import os
import secrets
import socket
from dataclasses import dataclass, field


def new_name() -> str:
    # New at each start: a restarted container has the same host name and process id.
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Options:
    """What one run of `runworker` was asked to do."""

    processes: int
    threads: int
    # Empty means every queue.
    queues: tuple[str, ...]
    grace: float
    burst: bool
    # Touched as the supervisor loops, for a liveness probe.
    alive_file: str | None = None
    name: str = field(default_factory=new_name)
