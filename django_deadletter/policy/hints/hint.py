"""What one type hint describes: its kind, its members, and whether it changes a JSON value."""

import dataclasses
import inspect
from collections import OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

import msgspec

from ..annotations import fields_of, is_typed_dict, special_form, unwrapped

# The type that a handler receives for each kind of collection.
COLLECTIONS: dict[Any, Callable[[Iterable[Any]], Any]] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    frozenset: frozenset,
    tuple: tuple,
    deque: deque,
}
# A handler receives a plain dictionary for each of these.
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, OrderedDict, defaultdict)
_SCALARS = (UUID, Decimal, date, time, datetime, timedelta)

# A record is a dataclass, a NamedTuple or a TypedDict. A choice is an enum or a `Literal`.
Form = Literal["annotated", "union", "mapping", "record", "collection", "scalar", "choice", "other"]


class Hint:
    """One type hint. Its properties are computed on first use, as a type may contain itself."""

    def __init__(self, hint: Any) -> None:
        self.type = unwrapped(hint)
        # The type without its parameters: `list` for `list[int]`.
        self.kind = get_origin(self.type) or self.type

    def is_a(self, base: Any) -> bool:
        return inspect.isclass(self.kind) and issubclass(self.kind, base)

    @cached_property
    def form(self) -> Form:
        if self.kind is Annotated:
            return "annotated"
        if self.kind in (Union, UnionType):
            return "union"
        if self.kind in _MAPPINGS:
            return "mapping"
        if self._is_record():
            return "record"
        if self._is_collection():
            return "collection"
        if self.kind in _SCALARS:
            return "scalar"
        return "choice" if self.kind is Literal or self.is_a(Enum) else "other"

    @cached_property
    def members(self) -> "list[Hint]":
        """The hints directly inside this one."""
        inside = get_args(self.type)
        if self.form == "record":
            inside = tuple(self.fields.values())
        elif self.form == "annotated":
            inside = inside[:1]
        elif self.form == "mapping":
            inside = inside if len(inside) == 2 else (Any, Any)
        elif self.form == "collection":
            inside = tuple(item for item in inside if item is not Ellipsis) or (Any,)
        elif self.form != "union":
            inside = ()
        return [Hint(member) for member in inside]

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The annotation of each field of a record."""
        return fields_of(self.type)

    @cached_property
    def required_keys(self) -> set[str]:
        """The keys that a TypedDict must have. `__required_keys__` misses quoted annotations."""
        marks = {name: special_form(hint) for name, hint in self.fields.items()}
        return {
            name
            for name, mark in marks.items()
            if mark == "Required" or (name in self.kind.__required_keys__ and mark != "NotRequired")
        }

    @cached_property
    def validators(self) -> list[Callable[[Any], Any]]:
        extras = get_args(self.type)[1:] if self.form == "annotated" else ()
        return [extra for extra in extras if callable(extra) and not inspect.isclass(extra)]

    @cached_property
    def allows_text(self) -> bool:
        inner = self.members if self.form in ("annotated", "union") else ()
        return self.kind is str or any(member.allows_text for member in inner)

    @cached_property
    def converts(self) -> bool:
        """Whether some value arrives as anything but its JSON. A union with `str` never does."""
        parts = self._parts(skip=lambda part: part.form == "union" and part.allows_text)
        return any(part._converts_itself() for part in parts)

    @cached_property
    def stays_json(self) -> bool:
        """Whether no part converts or has a validator, so that msgspec alone can check a value."""
        return not any(part._converts_itself() or part.validators for part in self._parts())

    @cached_property
    def is_checkable(self) -> bool:
        """Whether msgspec knows which JSON stands for this type."""
        try:
            described = repr(msgspec.inspect.type_info(self.type))
        except Exception:
            return False
        # msgspec would expect bytes as base64, but Django delivers them as text.
        return not any(f"{kind}Type(" in described for kind in ("Custom", "Bytes", "ByteArray"))

    def _parts(self, skip: "Callable[[Hint], bool]" = lambda part: False) -> "Iterator[Hint]":
        """Yield this hint and those inside it at any depth, each type once."""
        seen, waiting = [], [self]
        while waiting:
            if (part := waiting.pop()).type not in seen and not skip(part):
                seen.append(part.type)
                waiting += part.members
                yield part

    def _is_collection(self) -> bool:
        # The places in `tuple[int, *Rest]` cannot be told apart by counting.
        is_open = any(repr(item).startswith(("*", "typing.Unpack")) for item in get_args(self.type))
        return inspect.isclass(self.kind) and self.kind in COLLECTIONS and not is_open

    def _is_record(self) -> bool:
        if self.is_a(tuple):
            return hasattr(self.kind, "_fields")
        if self.is_a(str | int | float | Enum):  # These are stored as their plain value.
            return False
        is_dataclass = self.is_a(object) and dataclasses.is_dataclass(self.kind)
        return is_dataclass or is_typed_dict(self.kind)

    def _converts_itself(self) -> bool:
        if self.kind is Literal:
            return any(isinstance(choice, Enum) for choice in get_args(self.type))
        if self.form == "mapping":
            return self.members[0].kind is int
        if self.form == "collection":
            return COLLECTIONS[self.kind] is not list
        if self.form == "record":
            return not is_typed_dict(self.kind)
        return self.form in ("scalar", "choice")
