"""Importing the project's tasks in threads, so that a module that hangs holds nothing else up."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from django.db import connections

from ..core.compat import Task
from ..core.timings import timings
from ..errors import UnknownTask
from ..execution.logs import brief, logger
from ..policy import definitions, names
from ..policy.definitions import Definition

# Maintenance has its other steps to get back to.
_TURN = 0.1
# Long enough for a heavy library, and inside the 30 s that the supervisor allows a step.
HANGS_AFTER = 20.0
# Once one import hangs, because the others may be waiting for the same module.
_SHORT_WAIT = 0.5
# What is left of those 30 s. An import that comes later is another step's.
_SHARED_FOR = 10.0


class Loader:
    """One at a time, because modules that import each other would fail side by side."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[str], object]] = {
            **dict.fromkeys(names.task_modules(), import_module),
            **dict.fromkeys(names.scheduled_in_settings(), names.find_task),
        }
        self._found: dict[str, object] = {}
        self._thread: threading.Thread | None = None
        self._give_up_at = 0.0
        # The modules and tasks that have failed, or have not come yet.
        self.missing = set(self._waiting)

    def proceed(self) -> bool:
        """Wait for a moment at most. True once each has loaded, failed or had its time."""
        until = time.monotonic() + _TURN
        while self._thread or self._waiting:
            if self._thread is None:
                name = next(iter(self._waiting))
                load = partial(self._load, name, self._waiting.pop(name))
                self._thread = threading.Thread(target=load, name=name, daemon=True)
                self._give_up_at = time.monotonic() + timings().import_timeout
                self._thread.start()
            self._thread.join(max(0.0, until - time.monotonic()))
            if self._thread.is_alive():
                if time.monotonic() < self._give_up_at:
                    return False
                logger.warning("%s is slow to load, and its schedules wait.", self._thread.name)
            self._thread = None
        return True

    def tasks(self) -> "dict[str, Task[Any, Any]]":
        found = self._found.copy()
        named = {item.module_path: item for item in found.values() if isinstance(item, Task)}
        return names.tasks_in(found) | named

    def _load(self, name: str, load: Callable[[str], object]) -> None:
        try:
            self._found[name] = load(name)
            self.missing.discard(name)
        except BaseException as error:
            logger.error("%s cannot be loaded, so no schedule in it runs (%s).", name, brief(error))
        finally:
            connections.close_all()


@contextmanager
def without_hanging() -> Iterator[None]:
    """In the whole process, a task whose import hangs counts as one that cannot be loaded."""
    definitions.loader = _Scouts().load
    try:
        yield
    finally:
        definitions.loader = definitions.import_definition


class _Scouts:
    """A thread goes ahead of each task's first import, to find out whether it ends."""

    def __init__(self) -> None:
        # With the time at which to stop waiting for it. It may still arrive later.
        self._sent: dict[str, tuple[threading.Thread, float]] = {}

    def load(self, name: str) -> Definition:
        if name not in self._sent:
            now, module = time.monotonic(), name.rpartition(".")[0]
            # Those of one step share one wait, or they would outlast it. So do those of one module.
            ends = [
                end
                for other, end in self._sent.copy().values()
                if other.is_alive()
                if now < end + _SHARED_FOR or other.name.rpartition(".")[0] == module
            ]
            scout = threading.Thread(target=_scout, args=[name], name=name, daemon=True)
            scout.start()
            self._sent[name] = scout, max(min([now + HANGS_AFTER, *ends]), now + _SHORT_WAIT)
        scout, give_up_at = self._sent[name]
        scout.join(max(0.0, give_up_at - time.monotonic()))
        if scout.is_alive():
            raise UnknownTask(f"{name} cannot be loaded: an import hangs", reason="an import hangs")
        return definitions.import_definition(name)


def _scout(name: str) -> None:
    with suppress(BaseException):  # The caller meets it again.
        definitions.import_definition(name)
    connections.close_all()
