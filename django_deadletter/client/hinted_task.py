"""The class of our tasks, which makes type hints work under other backends too."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from ..core.compat import BaseTaskBackend, ImmediateBackend, Task, TaskResult, TaskResultStatus
from ..payloads import encoding
from ..policy.celery_options import METHOD_ADVICE
from ..policy.definitions import define

if TYPE_CHECKING:
    _Task = Task[Any, Any]
else:
    _Task = Task  # Django's own is not generic at run time.


class HintedTask(_Task):
    """
    A task that hands other backends JSON, and converts it back when they call it.

    Django's backends refuse any other value, and every backend runs a task through `call`.
    """

    __slots__ = ()

    def enqueue(self, /, *args: Any, **kwargs: Any) -> "TaskResult[Any, Any]":
        backend = self.get_backend()
        return self._with_return_value(backend.enqueue(*self._call_for(backend, args, kwargs)))

    async def aenqueue(self, /, *args: Any, **kwargs: Any) -> "TaskResult[Any, Any]":
        backend = self.get_backend()
        call = self._call_for(backend, args, kwargs)
        return self._with_return_value(await backend.aenqueue(*call))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        given, named = self._as_hinted(args, kwargs)
        return super().call(*given, **named)

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        given, named = self._as_hinted(args, kwargs)
        return await super().acall(*given, **named)

    if not TYPE_CHECKING:  # A type checker would then accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in METHOD_ADVICE:
                raise AttributeError(f".{name}() is Celery's method. {METHOD_ADVICE[name]}")
            return object.__getattribute__(self, name)

    def _as_hinted(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not (definition := define(self)).converts:
            return args, kwargs
        given, named = definition.as_hinted(args[self.takes_context :], kwargs)
        return [*args[: self.takes_context], *given], named

    def _call_for(self, backend: BaseTaskBackend, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Return the task and the arguments to give to this backend."""
        if getattr(backend, "_converts_arguments", False):
            return self, args, kwargs
        definition = define(self)
        returns_json = isinstance(backend, ImmediateBackend) and definition.return_hint.converts
        task = _copy(self, _ReturnsJson) if returns_json else self
        return task, *definition.as_json(args, kwargs)

    def _with_return_value(self, result: "TaskResult[Any, Any]") -> "TaskResult[Any, Any]":
        if type(result.task) is _ReturnsJson:
            object.__setattr__(result, "task", self)
            if result.status == TaskResultStatus.SUCCESSFUL:
                returned = define(self).result(result.return_value)
                object.__setattr__(result, "_return_value", returned)
        return result


class _ReturnsJson(HintedTask):
    """A task for the immediate backend, which fails any task whose result is not JSON."""

    __slots__ = ()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return encoding.normalize(super().call(*args, **kwargs), encoding.RESULT, typed=True)


def as_hinted_task(task: "Task[Any, Any]") -> "Task[Any, Any]":
    """Return the task as a `HintedTask`, unless its backend has a task class of its own."""
    return _copy(task, HintedTask) if type(task) is Task else task


def _copy(task: "Task[Any, Any]", kind: type[HintedTask]) -> HintedTask:
    return kind(**{field.name: getattr(task, field.name) for field in fields(task)})
