"""Finding the async calls, such as `await_for(...)`, that a handler has not awaited."""

import asyncio
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from inspect import CORO_CREATED, CORO_RUNNING, CORO_SUSPENDED, getcoroutinestate, unwrap
from traceback import walk_stack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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


_WAITS = ("asleep", "await_for", "agather")
# What `references` is for an object that nothing else refers to.
_UNREFERENCED = _Call(object(), "").references


class Unawaited:
    """
    One attempt's async calls.

    It keeps those alive that have not started, because one that is gone cannot say why.
    """

    def __init__(self, handler: Any, shown: Callable[[str], str]) -> None:
        self._handler_code, self._shown = getattr(unwrap(handler), "__code__", None), shown
        self._calls: list[_Call] = []
        self._lock = threading.Lock()
        # The names of all calls that still exist, whether or not they have started.
        self._names = WeakKeyDictionary[Any, object]()
        self._watches_handler = False
        self._loop: asyncio.AbstractEventLoop | None = None
        # The error for a call whose asyncio task the handler has left behind.
        self._left_behind: RuntimeError | None = None

    def add(self, coroutine: Any, name: object) -> None:
        with self._lock:
            if self._calls and not self._calls[-1].is_untouched:
                self._calls.pop()
            self._calls.append(_Call(coroutine, name))
            self._names[coroutine] = name
        with suppress(RuntimeError):  # A sync handler has no event loop.
            self._loop = asyncio.get_running_loop()
        if not self._watches_handler:
            self._watch_handler()

    def dropped(self) -> RuntimeError | None:
        """Return an error for the first call that nothing can await any more."""
        # The count is read first. After that no other thread can start such a coroutine.
        lost = (c for c in self._untouched() if c.references == _UNREFERENCED and c.is_untouched)
        return self._error(next(lost, None))

    def passed_wait(self) -> RuntimeError | None:
        """Return an error for a wait that was called before the work that begins, and only kept."""
        with self._lock:
            in_order = [_Call(*item) for item in self._names.items()]
        for call in in_order:
            if getcoroutinestate(call.coroutine) in (CORO_RUNNING, CORO_SUSPENDED):
                break
            if call.is_untouched and call.coroutine.__name__ in _WAITS:
                tasks = asyncio.all_tasks(self._loop) if self._loop else ()
                if all(task.get_coro() is not call.coroutine for task in tasks):
                    return self._error(call) if call.is_untouched else None
        return None

    def at_end(self, raised: BaseException | None) -> RuntimeError | None:
        """Return the error that takes the place of how the handler has ended, if there is one."""
        # A coroutine that is used in place of its result gives an error that names no call.
        is_misused = isinstance(raised, TypeError | AttributeError) and "coroutine" in str(raised)
        if raised is None or is_misused:
            problem = self._error(next(iter(self._untouched()), None))
        else:  # An error or a wait may have come between a call and its `await`.
            problem = self.dropped() if isinstance(raised, Skip) else None
        if raised is None or isinstance(raised, Skip):
            problem = problem or self._left_behind
        for call in self._untouched():
            call.coroutine.close()
        return problem

    def _watch_handler(self) -> None:
        """If this is the handler's own asyncio task, look at the other tasks when it ends."""
        if any(frame.f_code is self._handler_code for frame, _ in walk_stack(sys._getframe())):
            with suppress(RuntimeError):  # A sync handler has no event loop.
                if task := asyncio.current_task():
                    self._watches_handler = True
                    task.add_done_callback(self._check_tasks)

    def _check_tasks(self, handler: "asyncio.Task[Any]") -> None:
        """Note a call that the loop's end is about to cancel, as after a bare `asyncio.gather`."""
        for task in asyncio.all_tasks():
            if (coroutine := task.get_coro()) in self._names and not task.cancelling():
                self._left_behind = self._error(_Call(coroutine, self._names[coroutine]))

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
            f"{function}({name}) was never awaited. Await it or its task, or in code that is not "
            f"async call {function.removeprefix('a')}(...)."
        )
