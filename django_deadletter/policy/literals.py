"""
Which string literals in a project's code name its effects.

This reads bytecode and not source, because a deploy may replace the files under a running worker.
"""

import dis
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from importlib import import_module
from itertools import accumulate
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from msgspec import Struct

from ..compat import Task

# The fixed parts of a name: ("order:", ":charge") for f"order:{pk}:charge".
Literal = tuple[str, ...]

_CALLED = ("effect", "aeffect")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[sdr]")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A shorter prefix could begin a name by chance.
_SHORTEST_PREFIX = 3


class Naming(Struct, frozen=True):
    """The literal that named an effect, and the function that had it, as "module:qualname"."""

    literal: Literal
    site: str


@dataclass
class Literals:
    """What some functions, and the project's functions that they lead to, could name effects."""

    # The literals that are the first argument of `effect`, each with its site.
    direct: dict[Literal, str] = field(default_factory=dict)
    # Every string in the code, which matters where a name comes through a variable.
    strings: dict[str, str] = field(default_factory=dict)
    # Those of the functions that pass `aliases`.
    aliases: set[str] = field(default_factory=set)
    has_indirect_calls: bool = False

    def has(self, literal: Literal) -> bool:
        if literal in self.direct or self.aliases.issuperset(literal):
            return True
        could_be_passed = self.has_indirect_calls or not self.direct
        return could_be_passed and all(part in self.strings for part in literal)


def naming_of(name: str, handler: Any, callers: Iterable[tuple[str, CodeType]]) -> Naming | None:
    """Find the literal that gave an effect its name. None if the name is all data."""
    found = _scan_once(handler, _sites(callers))
    fitting = [Naming(parts, site) for parts, site in found.direct.items() if _fits(parts, name)]
    if found.has_indirect_calls or not found.direct:
        fitting += (
            Naming((text,), site)
            for text, site in found.strings.items()
            if text == name or (len(text) >= _SHORTEST_PREFIX and name.startswith(text))
        )
    best = max(fitting, key=lambda naming: len("".join(naming.literal)), default=None)
    # Only a literal that a later run would find again, so that unchanged code is never stopped.
    return best if best and _scan_once(handler, (best.site,)).has(best.literal) else None


def scan(
    handler: Any, sites: Iterable[str], callers: Iterable[tuple[str, CodeType]] = ()
) -> Literals:
    """The literals that the running code has, as far as the handler and these sites lead."""
    found, seen = Literals(), set()
    home = str(getattr(handler, "__module__", "")).partition(".")[0]
    waiting = [handler, *map(_resolve, (*sites, *_sites(callers)))]
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if type(item) is FunctionType:
            waiting += _held_by(item)
            is_library = item.__code__.co_filename.startswith(_LIBRARIES)
            package = str(item.__module__).partition(".")[0]
            if package != "django_deadletter" and (package == home or not is_library):
                waiting += _read(item, found)
        else:
            waiting += _functions_in(item)
    return found


@lru_cache(1000)
def _scan_once(handler: Any, sites: tuple[str, ...]) -> Literals:
    return scan(handler, sites)


def _sites(callers: Iterable[tuple[str, CodeType]]) -> tuple[str, ...]:
    return tuple(_site(module, code) for module, code in callers)


def _site(module: str, code: CodeType) -> str:
    return f"{module}:{code.co_qualname.partition('.<locals>')[0]}"


def _resolve(site: str) -> Any:
    """The function at a site, or else its class, in which it may have been renamed."""
    module, _, qualname = site.partition(":")
    found = None
    with suppress(Exception):
        holder: Any = sys.modules.get(module) or import_module(module)
        for name in qualname.split("."):
            found = holder = vars(holder)[name]
    return found.func if issubclass(type(found), Task) else found  # type: ignore[union-attr]


def _fits(literal: Literal, name: str) -> bool:
    return bool(re.search(".*".join(map(re.escape, literal)), name))


def _held_by(function: FunctionType) -> Iterator[Any]:
    """What a decorator has wrapped."""
    yield vars(function).get("__wrapped__")
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # An empty cell.
            yield cell.cell_contents


def _functions_in(item: Any) -> Iterable[Any]:
    # Not isinstance(), which would wake a lazy object.
    kind = type(item)
    if issubclass(kind, type):
        return [member for member in vars(item).values() if not issubclass(type(member), type)]
    if issubclass(kind, staticmethod | classmethod | MethodType):
        return [item.__func__]
    return [item.func] if kind is partial else ()


def _read(function: FunctionType, found: Literals) -> Iterator[Any]:
    """Add one function's literals, and yield what it refers to."""
    site, code = _site(function.__module__, function.__code__), _read_code(function.__code__)
    named = [*_referred_to(function.__globals__, code.names), *_held_by(function)]
    defaults = [function.__defaults__, function.__kwdefaults__]
    strings = code.strings.union(*map(_strings_in, (*named, *defaults)))
    found.direct = dict.fromkeys(code.direct, site) | found.direct
    found.strings = dict.fromkeys(strings, site) | found.strings
    found.aliases |= strings if "aliases" in code.strings else set()
    found.has_indirect_calls |= code.has_indirect_calls
    yield from named


def _referred_to(namespace: Any, names: frozenset[str], depth: int = 3) -> Iterator[Any]:
    for name in names & namespace.keys():
        item = namespace[name]
        if not issubclass(type(item), ModuleType | type):
            yield item
        elif depth:
            yield from _referred_to(vars(item), names | {"__init__"}, depth - 1)


def _strings_in(value: Any, depth: int = 2) -> Iterator[str]:
    kind = type(value)
    if issubclass(kind, Enum):
        yield from _strings_in(value.value, depth)
    elif kind is str:
        yield from _parts(value)
    elif depth and kind in (tuple, list, set, frozenset, dict):
        for item in (*value, *value.values()) if kind is dict else tuple(value):
            yield from _strings_in(item, depth - 1)


def _parts(template: str) -> Literal:
    return tuple(filter(None, _PLACEHOLDER.split(template)))


class _Code(Struct):
    """The facts of one function's bytecode, with that of the functions inside it."""

    names: frozenset[str]
    strings: frozenset[str]
    direct: frozenset[Literal]
    has_indirect_calls: bool


@lru_cache(10_000)
def _read_code(code: CodeType) -> _Code:
    inner = [_read_code(constant) for constant in code.co_consts if type(constant) is CodeType]
    steps = [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]
    first_arguments = [
        _literal_at(steps[index + 1 :])
        for index, step in enumerate(steps)
        if step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
        if step.argval in _CALLED
    ]
    return _Code(
        frozenset(code.co_names).union(*(each.names for each in inner)),
        frozenset(_strings_in(code.co_consts, 3)).union(*(each.strings for each in inner)),
        frozenset(filter(None, first_arguments)).union(*(each.direct for each in inner)),
        () in first_arguments or any(each.has_indirect_calls for each in inner),
    )


def _literal_at(steps: list[dis.Instruction]) -> Literal:
    """The fixed parts of the expression that these instructions begin with, if it has words."""
    steps = steps[steps[0].opname == "PUSH_NULL" :]
    end = next(
        (
            n
            for n, step in enumerate(steps)
            if step.opname == "BUILD_STRING" and _covers(step, steps[0])
        ),
        1,
    )
    changes = (dis.stack_effect(step.opcode, step.arg, jump=False) for step in steps[:end])
    depths = list(accumulate(changes))
    parts = tuple(
        part
        for index, step in enumerate(steps[:end])
        # A constant that something inside a placeholder takes off the stack is no fixed part.
        if step.opname == "LOAD_CONST" and type(step.argval) is str
        if min(depths[index:]) == depths[index]
        for part in _parts(step.argval)
    )
    return parts if any(map(str.isalnum, "".join(parts))) else ()


def _covers(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    """Whether the source of an instruction begins no later than that of an earlier one."""
    starts = [(p.lineno, p.col_offset) for step in (outer, inner) if (p := step.positions)]
    return None not in (*starts[0], *starts[1]) and starts[0] <= starts[1]
