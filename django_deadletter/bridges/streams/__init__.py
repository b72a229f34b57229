"""Dead letters for the consumer of a stream or a change feed, with no app and no client."""

from collections.abc import Mapping
from typing import Any

from asgiref.sync import sync_to_async

from ...core.compat import Task

__all__ = ["aconsume", "consume"]


def consume(
    task: "Task[Any, Any]",
    message: bytes | str | Mapping[Any, Any] | None,
    *,
    source: str,
    partition: int | str | bytes = 0,
    offset: int | str | bytes,
) -> None:
    """
    Run `task` here on one message, and park the message as a job if that fails.

    If this returns, commit the offset. If it raises, do not. `message` is for the task's
    `decode`, unless it is a mapping of keyword arguments already.
    """
    # A consumer's module may be imported before models are loaded.
    from . import consuming, positions

    if not isinstance(task, Task):
        raise TypeError(f"consume() takes a function that is decorated with @task, not {task!r}.")
    consuming.consume(task, message, positions.Position.of(source, partition, offset))


async def aconsume(
    task: "Task[Any, Any]",
    message: bytes | str | Mapping[Any, Any] | None,
    *,
    source: str,
    partition: int | str | bytes = 0,
    offset: int | str | bytes,
) -> None:
    """Do as `consume` does, in an async consumer. An async handler runs on the caller's loop."""
    await sync_to_async(consume)(task, message, source=source, partition=partition, offset=offset)
