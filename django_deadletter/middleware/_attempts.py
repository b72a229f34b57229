"""What the middleware for error reporters and for traces both need."""

import atexit
import os
from collections.abc import Callable
from functools import cache

from ..client.context import CurrentJob
from ..errors import ClaimLost, JobError, Skip
from ..policy.classification import classify
from ..policy.definitions import find_definition

SYSTEM = "django_deadletter"
FLUSH_SECONDS = 2


def as_failure(job: CurrentJob, error: BaseException) -> JobError | None:
    """Return what a handler's exception counts as, or None if it does not fail the attempt."""
    if isinstance(error, ClaimLost):
        return None
    known = classify(error, find_definition(job.task).policy)
    return None if isinstance(known, Skip) else known


def at_exit(flush: Callable[[], None]) -> None:
    """Call `flush` when this process exits. A worker's child drops the hooks that it inherits."""
    _register(flush, os.getpid())


@cache
def _register(flush: Callable[[], None], pid: int) -> None:
    atexit.register(flush)
