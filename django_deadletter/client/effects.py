"""Actions on the outside world that happen once, or else are known to be in doubt."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn, TypedDict, TypeVar, Unpack, overload
from uuid import uuid4

from asgiref.sync import async_to_sync, sync_to_async

from ..core import values
from ..core.compat import Task
from ..errors import ResultMissing
from ..payloads import encoding
from ..policy.definitions import define
from ..policy.names import check_runs_as_declared, find_task
from . import calls
from .context import EffectCall, EffectRunner

Json = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
# A result that comes back from the journal as it went in. Any other is converted, and is `Any`.
J = TypeVar("J", bound=Json)
# Any result. With `object` in its place, mypy would find every call with a lambda ambiguous.
T = TypeVar("T")


class _Options(TypedDict, total=False):
    repeat_within: float | timedelta | None
    reconcile: Callable[[str], Any] | None
    aliases: Sequence[str]
    undo: "Task[Any, Any] | None"


@overload
def effect(name: str, fn: Callable[[str], J], **options: Unpack[_Options]) -> J: ...
@overload
def effect(name: str, fn: Callable[[str], T], **options: Unpack[_Options]) -> Any: ...
def effect(
    name: str,
    fn: Callable[[str], Any],
    *,
    repeat_within: float | timedelta | None = None,
    reconcile: Callable[[str], Any] | None = None,
    aliases: Sequence[str] = (),
    undo: "Task[Any, Any] | None" = None,
) -> Any:
    """
    Call `fn(key)` once for this job or its idempotency key, and return its result as JSON.

    If an earlier call's outcome is unknown, `reconcile(key)` may confirm it by returning the
    result. Failing that, `fn` is called again only within `repeat_within` of the first call: the
    time for which the provider honours the key. `aliases` are the names that it had before.
    `undo` is a task that takes the result, for when someone asks to undo a dead job's work.
    """
    journal = calls.find_journal()
    call = _checked(journal, name, fn, repeat_within, reconcile, aliases, undo, is_async=False)
    return _run(journal, call)


@overload
async def aeffect(
    name: str, fn: Callable[[str], Coroutine[Any, Any, J]], **options: Unpack[_Options]
) -> J: ...
@overload
async def aeffect(name: str, fn: Callable[[str], J], **options: Unpack[_Options]) -> J: ...
@overload
async def aeffect(name: str, fn: Callable[[str], T], **options: Unpack[_Options]) -> Any: ...
@calls.must_be_awaited
async def aeffect(
    name: str,
    fn: Callable[[str], Any],
    *,
    repeat_within: float | timedelta | None = None,
    reconcile: Callable[[str], Any] | None = None,
    aliases: Sequence[str] = (),
    undo: "Task[Any, Any] | None" = None,
) -> Any:
    """Do what `effect` does, in an async handler. `fn` and `reconcile` may return awaitables."""
    journal = calls.find_journal()
    call = _checked(journal, name, fn, repeat_within, reconcile, aliases, undo, is_async=True)
    call = replace(call, fn=_awaiting(fn), reconcile=reconcile and _awaiting(reconcile))
    return await sync_to_async(_run)(journal, call)


class MissingResult:
    """Stands in for an effect's result that is not stored. Any use of it stops the job."""

    def __init__(self, name: str, why: str, stop: Callable[[Exception], Exception] | None) -> None:
        self._about = name, why, stop

    def __repr__(self) -> str:
        return f"<the missing result of the effect {self._about[0]!r}>"

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Libraries probe every object for such names.
            raise AttributeError(attribute)
        self._stop()

    def _stop(self, *args: object) -> NoReturn:
        name, why, stop = self._about
        error = ResultMissing(
            f"The effect {name!r} happened, but the handler uses its result, and none is stored "
            f"({why or 'it was erased'}). A person can supply it on the dead letter's page.",
            reason=f"effect {name!r} has no result",
        )
        raise stop(error) if stop else error

    __bool__ = __str__ = __format__ = __int__ = __float__ = __index__ = __hash__ = _stop
    __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = __enter__ = __exit__ = _stop
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _stop
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _stop


def dump_result(result: Any) -> tuple[str, str]:
    """Return an effect's result as stored text and "", or else "" and why it is not kept."""
    if isinstance(result, MissingResult):
        return "", f"{encoding.NOT_KEPT}: it is the missing result of another effect"
    return encoding.dump_effect_result(result)


def _run(journal: EffectRunner | None, call: EffectCall) -> Any:
    if journal:
        return journal.run_effect(call)
    text, problem = dump_result(call.fn(str(uuid4())))
    return encoding.load(text) if text else MissingResult(call.name, problem, None)


def _checked(
    journal: EffectRunner | None,
    name: str,
    fn: Callable[[str], Any],
    repeat_within: float | timedelta | None,
    reconcile: Callable[[str], Any] | None,
    aliases: Sequence[str],
    undo: "Task[Any, Any] | None",
    is_async: bool,
) -> EffectCall:
    with calls.checking(journal):
        aliases = values.texts(aliases)
        for each in name, *aliases:
            calls.check_name(each, "An effect's")
        if not callable(fn) or not (reconcile is None or callable(reconcile)):
            raise TypeError(
                "effect() takes a function of the key, such as `lambda key: send(...)`."
            )
        if not is_async and any(map(inspect.iscoroutinefunction, filter(None, (fn, reconcile)))):
            raise TypeError("Use `await aeffect(...)` with an async function.")
        return EffectCall(
            name=name,
            fn=fn,
            repeat_within=None if repeat_within is None else values.seconds(repeat_within),
            reconcile=reconcile,
            aliases=aliases,
            undo=None if undo is None else _name_of_undo(undo),
            callers=calls.callers(),
            handling=sys.exception(),
        )


def _name_of_undo(undo: object) -> str:
    """Check an effect's `undo` now, because whoever asks for it later cannot mend the code."""
    if not isinstance(undo, Task):
        raise TypeError("`undo` is a task, which gets the effect's result as its argument.")
    check_runs_as_declared(undo)
    declared = find_task(undo.module_path)
    for option in ("queue_name", "priority", "backend", "run_after"):
        if getattr(undo, option) != getattr(declared, option):
            raise TypeError(
                f"`undo` keeps only its task's name, so .using({option}=...) would be lost. "
                "Give it a task that is declared with the options it needs."
            )
    try:
        define(undo).signature.bind(None)
    except TypeError as error:
        raise TypeError(
            f"`undo` gets only the effect's result. {undo.module_path}: {error}"
        ) from None
    return undo.module_path


def _awaiting(fn: Callable[[str], Any]) -> Callable[[str], Any]:
    async def call(key: str) -> Any:
        result = fn(key)
        return await result if isinstance(result, Awaitable) else result

    # The coroutine runs on the handler's own event loop.
    return lambda key: async_to_sync(call)(key)
