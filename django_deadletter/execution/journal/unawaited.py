"""Finding the async calls, such as `await_for(...)`, that a handler has not awaited."""

import sys
import threading
from collections.abc import Callable
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any, NamedTuple

from ...errors import Skip


class _Call(NamedTuple):
    coroutine: Any
    name: object

    @property
    def references(self) -> int:
        return sys.getrefcount(self.coroutine)

    @property
    def is_untouched(self) -> bool:
        """Whether it has been neither started, nor cancelled, nor closed."""
        return getcoroutinestate(self.coroutine) == CORO_CREATED


# What `references` is for an object that nothing else refers to.
_UNREFERENCED = _Call(object(), "").references


class Unawaited:
    """
    One attempt's async calls that have not started.

    It keeps their coroutines alive, because one that is gone cannot say whether it was cancelled.
    """

    def __init__(self, shown: Callable[[str], str]) -> None:
        self._shown = shown
        self._calls: list[_Call] = []
        self._lock = threading.Lock()

    def add(self, coroutine: Any, name: object) -> None:
        with self._lock:
            if self._calls and not self._calls[-1].is_untouched:
                self._calls.pop()
            self._calls.append(_Call(coroutine, name))

    def dropped(self) -> RuntimeError | None:
        """Return an error for the first call that nothing can await any more."""
        # The count is read first. After that no other thread can start such a coroutine.
        lost = (c for c in self._untouched() if c.references == _UNREFERENCED and c.is_untouched)
        return self._error(next(lost, None))

    def at_end(self, raised: BaseException | None) -> RuntimeError | None:
        """Return the error that takes the place of how the handler has ended, if there is one."""
        # A coroutine that is used in place of its result gives an error that names no call.
        is_misused = isinstance(raised, TypeError | AttributeError) and "coroutine" in str(raised)
        if raised is None or is_misused:
            problem = self._error(next(iter(self._untouched()), None))
        else:  # An error or a wait may have come between a call and its `await`.
            problem = self.dropped() if isinstance(raised, Skip) else None
        for call in self._untouched():
            call.coroutine.close()
        return problem

    def _untouched(self) -> list[_Call]:
        with self._lock:
            self._calls = [call for call in self._calls if call.is_untouched]
            return self._calls.copy()

    def _error(self, call: _Call | None) -> RuntimeError | None:
        if not call:
            return None
        function = call.coroutine.__name__
        name = repr(self._shown(call.name)) if isinstance(call.name, str) else "..."
        return RuntimeError(
            f"{function}({name}) was never awaited, so it did not run. Put `await` before it, or "
            f"in code that is not async call {function.removeprefix('a')}(...)."
        )
