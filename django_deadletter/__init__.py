"""A django.tasks backend whose jobs never vanish, with dead letters and safe replay."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import errors, schedules
    from .backend import enqueue_many
    from .client.context import current_job
    from .client.decorator import task
    from .client.effects import aeffect, effect
    from .client.progress import get_progress
    from .client.steps import astep, step
    from .client.waits import (
        agather,
        asend_event,
        asleep,
        await_for,
        gather,
        send_event,
        sleep,
        wait_for,
    )
    from .services.cancel_jobs import cancel_jobs

__all__ = [
    "aeffect",
    "agather",
    "asend_event",
    "asleep",
    "astep",
    "await_for",
    "cancel_jobs",
    "current_job",
    "effect",
    "enqueue_many",
    "errors",
    "gather",
    "get_progress",
    "schedules",
    "send_event",
    "sleep",
    "step",
    "task",
    "wait_for",
]

# Django imports this package before models may be loaded, so the exports are lazy.
_MODULES = {
    "aeffect": "client.effects",
    "astep": "client.steps",
    "cancel_jobs": "services.cancel_jobs",
    "current_job": "client.context",
    "effect": "client.effects",
    "enqueue_many": "backend",
    "get_progress": "client.progress",
    "step": "client.steps",
    "task": "client.decorator",
    **dict.fromkeys(("sleep", "wait_for", "gather", "send_event"), "client.waits"),
    **dict.fromkeys(("asleep", "await_for", "agather", "asend_event"), "client.waits"),
}


def __getattr__(name: str) -> Any:
    if name in ("errors", "schedules"):
        return import_module(f".{name}", __name__)
    if name in _MODULES:
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
