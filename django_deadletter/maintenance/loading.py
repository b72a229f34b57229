"""Imports of the project's tasks, made in threads so that one that hangs holds nothing else up."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from django.db import connections

from ..errors import UnknownTask
from ..policy import definitions
from ..policy.definitions import Definition

# This is long enough for a heavy library, and inside the 30 s that the supervisor gives a service.
HANGS_AFTER = 20.0
# The wait once another import hangs, because this one may be waiting for the same module.
_SHORT_WAIT = 0.5
# What is left of those 30 s. An import that starts later belongs to another run of a service.
_SHARED_FOR = 10.0


class TimedImport:
    """One import in its own thread. Nobody waits for it past its deadline, but it may still end."""

    def __init__(self, name: str, load: Callable[[str], object], deadline: float) -> None:
        self.name = name
        self.deadline = deadline
        self._thread = threading.Thread(target=self._run, args=[load], name=name, daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, until: float = math.inf) -> bool:
        """Wait for the import, at most until that time or its deadline. Return whether it ended."""
        self._thread.join(max(0.0, min(until, self.deadline) - time.monotonic()))
        return not self.is_running

    def _run(self, load: Callable[[str], object]) -> None:
        with suppress(BaseException):  # Reporting a failed import is the caller's job.
            load(self.name)
        connections.close_all()


@contextmanager
def without_hanging() -> Iterator[None]:
    """Make the whole process treat a task whose import hangs as one that cannot be loaded."""
    imports: dict[str, TimedImport] = {}

    def load(name: str) -> Definition:
        if name not in imports:
            deadline = _deadline_for(name, list(imports.values()))
            imports[name] = TimedImport(name, definitions.import_definition, deadline)
        if not imports[name].wait():
            raise UnknownTask(f"{name} cannot be loaded: an import hangs", reason="an import hangs")
        # The import is known to end. Repeating it here gives its result or raises its error.
        return definitions.import_definition(name)

    definitions.loader = load
    try:
        yield
    finally:
        definitions.loader = definitions.import_definition


def _deadline_for(task: str, earlier: list[TimedImport]) -> float:
    """
    Return the time at which to give up on a task's import.

    The imports of one run of a service share a deadline, or together they would outlast the
    service's time limit. So do the imports of one module.
    """
    now, module = time.monotonic(), task.rpartition(".")[0]
    deadline = now + HANGS_AFTER
    for other in earlier:
        is_same_run = now < other.deadline + _SHARED_FOR
        if other.is_running and (is_same_run or other.name.rpartition(".")[0] == module):
            deadline = min(deadline, other.deadline)
    return max(deadline, now + _SHORT_WAIT)
