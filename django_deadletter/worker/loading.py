"""Importing the project's tasks in threads, so that a module that hangs holds nothing else up."""

import threading
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from django.db import connections

from ..compat import Task
from ..conf import config
from ..policy import names
from .logs import brief, logger

# Maintenance has its other steps to get back to.
_TURN = 0.1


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
                self._give_up_at = time.monotonic() + config().LEASE / 3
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
