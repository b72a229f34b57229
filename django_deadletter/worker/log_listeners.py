"""Starts the project's `QueueListener`s again in a child, because no thread survives a fork."""

import atexit
import logging
import multiprocessing.queues
import queue
import threading
from logging.handlers import QueueHandler, QueueListener
from typing import Any

_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)


def running() -> list[QueueListener]:
    """Return the listeners that have a thread in this process. Call it before the fork."""
    targets = (getattr(thread, "_target", None) for thread in threading.enumerate())
    owners = (getattr(target, "__self__", None) for target in targets)
    listeners = (owner for owner in owners if isinstance(owner, QueueListener))
    return [listener for listener in listeners if isinstance(listener.queue, _QUEUES)]


def restart(listeners: list[Any]) -> None:
    """
    Give each listener a new thread and a new queue, and have it empty that when the child exits.

    The old queue may be locked, and it may hold lines that the supervisor writes too.
    """
    for listener in listeners:
        if listener._thread and listener._thread.is_alive():
            continue  # The project has done this itself, with `os.register_at_fork`.
        old = listener.queue
        listener.queue, listener._thread = queue.Queue(getattr(old, "maxsize", 0)), None
        for reference in logging._handlerList:  # type: ignore[attr-defined]
            if isinstance(handler := reference(), QueueHandler) and handler.queue is old:
                handler.queue = listener.queue
        listener.start()
        atexit.register(listener.stop)
