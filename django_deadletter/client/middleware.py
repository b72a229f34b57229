"""A project's hooks around enqueueing and around each attempt."""

from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, TypeVar

from django.core.exceptions import ImproperlyConfigured

from ..core import values
from ..core.compat import Task
from ..core.conf import cached_until_settings_change, config
from ..payloads import encoding
from .context import CurrentJob

T = TypeVar("T")


@cached_until_settings_change
def hooks(method: str) -> list[Callable[..., Any]]:
    return [getattr(item, method) for item in instances() if hasattr(item, method)]


@cached_until_settings_change
def instances() -> list[Any]:
    try:
        made = [values.function(path)() for path in config().MIDDLEWARE]
        for instance in made:
            if not hasattr(instance, "capture") and not hasattr(instance, "wrap"):
                raise ValueError(f"{type(instance).__name__} has neither capture() nor wrap()")
    except ValueError as error:
        raise ImproperlyConfigured(f'DEADLETTER["MIDDLEWARE"]: {error}') from error
    return made


def enter_worker() -> None:
    """Load the middleware before a worker forks, so that every child has what it sets up."""
    for hook in hooks("_enter_worker"):
        hook()


def capture(task: "Task[Any, Any]") -> str:
    """Return the metadata that the middleware gives a new job, as stored text."""
    metadata: dict[str, Any] = {}
    for hook in hooks("capture"):
        metadata.update(hook(task) or {})
    return encoding.dump(metadata, "The metadata") if metadata else ""


def wrap(job: CurrentJob, call: Callable[[], T]) -> T:
    """Return `call()`, run inside each middleware's `wrap`. No middleware can swallow its error."""
    if not (wrappers := hooks("wrap")):
        return call()
    failure: BaseException = RuntimeError("A middleware swallowed another middleware's error.")
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper(job))
        try:
            return call()
        except BaseException as error:
            failure = error
            raise
    # Only a swallowed error gets here. The attempt failed all the same.
    raise failure


def frames_within(frames: TracebackType | None) -> TracebackType | None:
    """Return a traceback without the frames of the middleware that is handling the error."""
    inner = frames
    while inner and inner.tb_frame.f_code is not wrap.__code__:
        inner = inner.tb_next
    return inner or frames
