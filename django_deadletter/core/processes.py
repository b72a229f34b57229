"""Small helpers for the processes that hold jobs."""

import os
import secrets
import select
import socket
from collections.abc import Iterable


def new_worker_name() -> str:
    # The random part is needed because a restarted container has the same host name and pid.
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


def readable(fds: Iterable[int], timeout: float) -> set[int]:
    """Wait until one of these file descriptors can be read, and return those that can."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return {fd for fd, _ in poll.poll(max(0.0, timeout) * 1000)}
