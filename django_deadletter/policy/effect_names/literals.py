"""Finding the string literals that name effects, in a handler and in the code that it refers to."""

import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from msgspec import Struct

from ...core.compat import Task
from .bytecode import Literal, parts_of, read_code

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A shorter literal could begin or end a name by chance.
_SHORTEST_PART = 3


class Naming(Struct, frozen=True):
    """The literal that named an effect, and the function that had it, as "module:qualname"."""

    literal: Literal
    site: str


@dataclass
class Literals:
    """The literals that could name effects, in some functions and in those that they refer to."""

    # The literals that are the first argument of `effect`, each with its site.
    direct: dict[Literal, str] = field(default_factory=dict)
    # The literals that may be passed to `effect` through a variable or a parameter.
    indirect: dict[Literal, str] = field(default_factory=dict)
    aliases: set[Literal] = field(default_factory=set)
    has_indirect_calls: bool = False

    @property
    def may_name_indirectly(self) -> bool:
        """
        Whether an indirect literal may name an effect.

        This is also true if no call was found, as when `effect` is imported under another name.
        """
        return self.has_indirect_calls or not self.direct

    def has(self, literal: Literal) -> bool:
        is_passed = self.may_name_indirectly and literal in self.indirect
        return is_passed or literal in self.direct or literal in self.aliases


def naming_of(name: str, handler: Any, callers: Iterable[tuple[str, CodeType]]) -> Naming | None:
    """Return the literal that gave an effect its name, or None if the name is all data."""
    return _naming_at(name, handler, _sites(callers))


@lru_cache(1000)
def _naming_at(name: str, handler: Any, sites: tuple[str, ...]) -> Naming | None:
    found = _scan_once(handler, sites)
    fitting = [Naming(parts, site) for parts, site in found.direct.items() if _fits(parts, name)]
    if found.may_name_indirectly:
        fitting += (
            Naming(p, site) for p, site in found.indirect.items() if _is_name_or_end(p, name)
        )
    best = max(fitting, key=lambda naming: len("".join(naming.literal)), default=None)
    # A later run must be able to find the literal again, or unchanged code would be stopped.
    return best if best and _scan_once(handler, (best.site,)).has(best.literal) else None


def scan(
    handler: Any, sites: Iterable[str], callers: Iterable[tuple[str, CodeType]] = ()
) -> Literals:
    """Return the literals in the handler, in these sites and in the project code they refer to."""
    found, seen = Literals(), set()
    own_package = str(getattr(handler, "__module__", "")).partition(".")[0]
    waiting = [handler, *map(_resolve, (*sites, *_sites(callers)))]
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if type(item) is FunctionType:
            waiting += _held_by(item)
            is_library = item.__code__.co_filename.startswith(_LIBRARIES)
            package = str(item.__module__).partition(".")[0]
            if package != "django_deadletter" and (package == own_package or not is_library):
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
    """Return the function at a site, or else its class, in which it may have been renamed."""
    module, _, qualname = site.partition(":")
    found = None
    with suppress(Exception):
        holder: Any = sys.modules.get(module) or import_module(module)
        for name in qualname.split("."):
            found = holder = vars(holder)[name]
    return found.func if issubclass(type(found), Task) else found  # type: ignore[union-attr]


def _fits(literal: Literal, name: str) -> bool:
    return bool(re.search(".*".join(map(re.escape, literal)), name))


def _is_name_or_end(literal: Literal, name: str) -> bool:
    """Whether a literal that is not known to name an effect is this name, or one end of it."""
    is_at_an_end = name.startswith(literal[0]) or name.endswith(literal[-1])
    is_long = len("".join(literal)) >= _SHORTEST_PART
    return literal == (name,) or (is_long and is_at_an_end and _fits(literal, name))


def _held_by(function: FunctionType) -> Iterator[Any]:
    """Yield what a function wraps or closes over, such as the function inside a decorator."""
    yield vars(function).get("__wrapped__")
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # An empty cell.
            yield cell.cell_contents


def _functions_in(item: Any) -> Iterable[Any]:
    # isinstance() would evaluate a lazy object.
    kind = type(item)
    if issubclass(kind, type):
        return [member for member in vars(item).values() if not issubclass(type(member), type)]
    if issubclass(kind, staticmethod | classmethod | MethodType):
        return [item.__func__]
    return [item.func] if kind is partial else ()


def _read(function: FunctionType, found: Literals) -> Iterator[Any]:
    """Add one function's literals, and yield what it refers to."""
    site, code = _site(function.__module__, function.__code__), read_code(function.__code__)
    modules = [vars(module) for name in code.imports if (module := _import(name, function))]
    spaces = function.__globals__, *modules
    named = [item for space in spaces for item in _referred_to(space, code.names)]
    named += _held_by(function)
    held = {*_literals_in([*named, function.__defaults__, function.__kwdefaults__], depth=3)}
    found.direct = dict.fromkeys(code.direct, site) | found.direct
    found.indirect = dict.fromkeys(code.indirect | held, site) | found.indirect
    found.aliases |= code.listed | held if code.passes_aliases else set()
    found.has_indirect_calls |= code.has_indirect_calls
    yield from named


def _import(name: str, function: FunctionType) -> ModuleType | None:
    """Import a module that a function imports in its body, unless it is a library's."""
    with suppress(Exception):
        name = resolve_name(name, function.__globals__.get("__package__"))
        top = find_spec(name.partition(".")[0])
        if top and not (top.origin or "").startswith(_LIBRARIES):
            return import_module(name)
    return None


def _referred_to(namespace: Any, names: frozenset[str], depth: int = 3) -> Iterator[Any]:
    """Yield what has one of these names, also in the modules, classes and instances that do."""
    for name in names & namespace.keys():
        item = namespace[name]
        is_namespace = issubclass(type(item), ModuleType | type)
        if not is_namespace:
            yield item
        if depth and type(item) is not FunctionType:
            members = vars(item if is_namespace else type(item))
            yield from _referred_to(members, names | {"__init__"}, depth - 1)


def _literals_in(value: Any, depth: int) -> Iterator[Literal]:
    kind = type(value)
    if issubclass(kind, Enum):
        yield from _literals_in(value.value, depth)
    elif kind is str and (literal := parts_of(value)):
        yield literal
    elif depth and kind in (tuple, list, set, frozenset, dict):
        for item in (*value, *value.values()) if kind is dict else tuple(value):
            yield from _literals_in(item, depth - 1)
