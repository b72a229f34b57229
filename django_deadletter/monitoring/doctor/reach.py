"""Whether a function's code leads to another function, without running it."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

# A handler, a service, a gateway and its helper. Further calls lead into libraries.
_DEPTH = 4


def reaches(start: Callable[..., Any], goal: Callable[..., Any]) -> bool:
    """It follows global names, and attributes of modules and classes. It can miss a call."""
    seen: set[Any] = set()
    functions = {start, inspect.unwrap(start)}
    for _ in range(_DEPTH):
        seen |= functions
        named: set[Any] = set()
        for function in functions:
            if isinstance(function, FunctionType):
                names = set(_names(function.__code__))
                # The name alone counts, because it may be imported inside the function.
                if goal.__name__ in names:
                    return True
                named.update(_functions(function.__globals__, names, depth=3))
        if goal in named:
            return True
        functions = named - seen
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _functions(namespace: Any, names: set[str], depth: int) -> Iterator[Callable[..., Any]]:
    for name in names & namespace.keys():
        # Not isinstance(), which would wake a lazy object.
        kind = type(item := namespace[name])
        if kind in (FunctionType, staticmethod, classmethod):
            yield inspect.unwrap(item)
        elif depth and issubclass(kind, ModuleType | type):
            yield from _functions(vars(item), names, depth - 1)
