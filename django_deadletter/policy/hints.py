"""Type hints as readers, which check a JSON value and turn it into what the hint says."""

import dataclasses
import inspect
import json
from collections import OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

import msgspec

from ..payloads import encoding
from .annotations import Unknown, fields_of, is_typed_dict, unwrapped

_SCALARS = (UUID, Decimal, date, time, datetime, timedelta)
# What arrives for each kind of collection.
_COLLECTIONS: dict[Any, Callable[[Iterable[Any]], Any]] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    frozenset: frozenset,
    tuple: tuple,
    deque: deque,
}
# Each of these arrives as a plain dictionary.
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, OrderedDict, defaultdict)
_UNIONS = (Union, UnionType)

# Validators that are still to be called, each with the value that it is about.
Pending = list[tuple[Callable[[Any], Any], Any]]


class Misfit(TypeError):
    """A JSON value does not fit its hint. It collects the path to the value on its way up."""

    path = ""

    def __str__(self) -> str:
        return super().__str__() + (f" - at `${self.path[:200]}`" if self.path else "")


class Hint:
    """
    One type hint, and through `members` the hints inside it.

    msgspec checks every part that stays JSON, and parses the scalars. It cannot read the whole:
    it has no validators, no durations in seconds and no unions such as `date | datetime`, it
    refuses a hint with one unknown name in it, and it drops a TypedDict's other keys.
    """

    def __init__(self, hint: Any) -> None:
        self.type = unwrapped(hint)
        self.kind = get_origin(self.type) or self.type

    def check(self, value: Any) -> Any:
        """Return what `read` does, after the validators have accepted it."""
        if self._stays_json:
            if self._is_checkable:
                _convert(value, self.type)
            return value
        pending: Pending = []
        value = self._read(value, pending)
        for validator, part in pending:
            validator(part)
        return value

    def read(self, value: Any) -> Any:
        """Return the value as the hint says, or raise `Misfit`. The JSON is never changed."""
        return self._read(value, [])

    @cached_property
    def converts(self) -> bool:
        """Whether some value arrives as anything but its JSON."""
        parts = self._parts(lambda part: not part._is_union_with_text)
        return any(part._converts_itself for part in parts)

    @cached_property
    def members(self) -> "list[Hint]":
        """The hints directly inside this one, made late because a type may hold itself."""
        inside = get_args(self.type)
        if self._is_record:
            inside = tuple(self._fields.values())
        elif self.kind is Annotated:
            inside = inside[:1]
        elif self.kind in _MAPPINGS:
            inside = inside if len(inside) == 2 else (Any, Any)
        elif self._is_collection:
            inside = tuple(item for item in inside if item is not Ellipsis) or (Any,)
        elif self.kind not in _UNIONS:
            inside = ()
        return [Hint(member) for member in inside]

    def _parts(self, enter: "Callable[[Hint], bool]" = lambda part: True) -> "Iterator[Hint]":
        seen, waiting = [], [self]
        while waiting:
            if (part := waiting.pop()).type not in seen and enter(part):
                seen.append(part.type)
                waiting += part.members
                yield part

    def _is_a(self, base: Any) -> bool:
        return inspect.isclass(self.kind) and issubclass(self.kind, base)

    @cached_property
    def _is_collection(self) -> bool:
        # The places in `tuple[int, *Rest]` cannot be told apart by counting.
        is_open = any(repr(item).startswith(("*", "typing.Unpack")) for item in get_args(self.type))
        return inspect.isclass(self.kind) and self.kind in _COLLECTIONS and not is_open

    @cached_property
    def _is_record(self) -> bool:
        """Whether it is a class with named fields: a dataclass, a NamedTuple or a TypedDict."""
        if self._is_a(tuple):
            return hasattr(self.kind, "_fields")
        if self._is_a(str | int | float | Enum):  # These are stored as their plain value.
            return False
        is_dataclass = self._is_a(object) and dataclasses.is_dataclass(self.kind)
        return is_dataclass or is_typed_dict(self.kind)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return fields_of(self.type)

    @cached_property
    def _is_text(self) -> bool:
        inner = self.members if self.kind in (Annotated, *_UNIONS) else ()
        return self.kind is str or any(member._is_text for member in inner)

    @cached_property
    def _is_union_with_text(self) -> bool:
        return self.kind in _UNIONS and self._is_text

    @property
    def _converts_itself(self) -> bool:
        if self.kind is Literal:
            return any(isinstance(choice, Enum) for choice in get_args(self.type))
        if self.kind in _MAPPINGS:
            return self.members[0].kind is int
        if self._is_collection:
            return _COLLECTIONS[self.kind] is not list
        if self._is_record:
            return not is_typed_dict(self.kind)
        return self.kind in _SCALARS or self._is_a(Enum)

    @cached_property
    def _validators(self) -> list[Callable[[Any], Any]]:
        extras = get_args(self.type)[1:] if self.kind is Annotated else ()
        return [extra for extra in extras if callable(extra) and not inspect.isclass(extra)]

    @cached_property
    def _stays_json(self) -> bool:
        """Whether msgspec alone can deal with it, which is the fast path."""
        return not any(part._converts_itself or part._validators for part in self._parts())

    @cached_property
    def _is_checkable(self) -> bool:
        """Whether msgspec can tell what JSON stands for it."""
        try:
            described = repr(msgspec.inspect.type_info(self.type))
        except Exception:
            return False
        # msgspec would expect bytes as base64, but Django delivers them as text.
        return not any(f"{kind}Type(" in described for kind in ("Custom", "Bytes", "ByteArray"))

    def _checked(self, value: Any) -> Any:
        if self._is_checkable:
            _convert(value, self.type)
        return value

    def _read(self, value: Any, pending: Pending) -> Any:
        return self._checked(value) if self._stays_json else self._reader(value, pending)

    @cached_property
    def _reader(self) -> Callable[[Any, Pending], Any]:
        if self.kind is Annotated:
            return self._read_annotated
        if self.kind in _UNIONS:
            return self._read_union
        if self.kind in _MAPPINGS:
            return self._read_mapping
        if self._is_record:
            return self._read_record
        if self._is_collection:
            return self._read_collection
        return self._read_scalar if self.kind in _SCALARS else self._read_choice

    def _read_at(self, place: str | int, value: Any, pending: Pending) -> Any:
        try:
            return self._read(value, pending)
        except Misfit as misfit:
            misfit.path = (f"[{place}]" if isinstance(place, int) else f".{place}") + misfit.path
            raise

    def _read_scalar(self, value: Any, pending: Pending) -> Any:
        if self.kind is timedelta and type(value) in (int, float):
            try:
                return timedelta(seconds=value)
            except (OverflowError, ValueError):
                raise Misfit("The duration is out of range") from None
        try:
            return _convert(value, self.kind)
        except Misfit:
            # msgspec refuses an offset with seconds, which most zones had in the past.
            if self.kind in (datetime, time):
                with suppress(TypeError, ValueError):
                    if (parsed := self.kind.fromisoformat(value)).isoformat() == value:
                        return parsed
            raise

    def _read_choice(self, value: Any, pending: Pending) -> Any:
        """Read a member of an enum, or one of a `Literal`'s values."""
        choices = get_args(self.type) if self.kind is Literal else self.kind
        if self.kind is not Literal and not isinstance(value, bool):
            with suppress(TypeError, ValueError):
                return self.kind(value)  # It also knows combined flags, and calls `_missing_`.
        for choice in choices:
            with suppress(TypeError, ValueError):
                stored = encoding.normalize(choice, "", typed=True)
                if stored == value and type(stored) is type(value):
                    return choice
        raise Misfit(f"Invalid enum value {value!r}")

    def _read_annotated(self, value: Any, pending: Pending) -> Any:
        inner = self.members[0]
        arrived = inner._read(value, pending)
        has_constraints = any(isinstance(extra, msgspec.Meta) for extra in get_args(self.type))
        if has_constraints:
            self._checked(value if inner._stays_json else arrived)
        if arrived is not None:
            pending += [(validator, arrived) for validator in self._validators]
        return arrived

    def _read_union(self, value: Any, pending: Pending) -> Any:
        misfit = None
        for member in sorted(self.members, key=lambda member: member._rank(value)):
            if self._is_text and member.converts:
                return value
            own: Pending = []
            try:
                arrived = member._read(value, own)
            except Misfit as error:
                misfit = misfit if member.kind is type(None) else error
            else:
                pending += own
                return arrived
        assert misfit
        raise misfit

    def _rank(self, value: Any) -> int:
        """Return when a union tries this member. A value that fits as it is stays as it is."""
        if not self.converts:
            return 0 if self._is_checkable and self.kind not in (Any, Unknown) else 3
        is_other = self._is_record and type(value) is dict and value.keys() - self._fields.keys()
        return 2 if is_other else 1

    def _read_collection(self, value: Any, pending: Pending) -> Any:
        items = _convert(value, list)
        members = self.members * len(items)
        if self.kind is tuple and get_args(self.type)[-1:] not in ((), (Ellipsis,)):
            members = self.members
            if len(items) != len(members):
                raise Misfit(f"Expected `array` of length {len(members)}, got {len(items)}")
        read = [members[n]._read_at(n, item, pending) for n, item in enumerate(items)]
        return _build(_COLLECTIONS[self.kind], read)

    def _read_mapping(self, value: Any, pending: Pending) -> Any:
        keys, items = self.members
        return {
            keys._read_key(key, pending): items._read_at(key, item, pending)
            for key, item in _convert(value, dict).items()
        }

    def _read_key(self, key: str, pending: Pending) -> Any:
        """JSON's keys are text, also where the value's own JSON is a number."""
        try:
            return self._read_at(key, key, pending)
        except Misfit:
            with suppress(ValueError):
                if type(number := json.loads(key)) in (int, float):
                    return self._read_at(key, number, pending)
            raise

    def _read_record(self, value: Any, pending: Pending) -> Any:
        if self._is_a(tuple):
            if len(items := _convert(value, list)) > len(self._fields):
                raise Misfit(f"Expected `array` of length {len(self._fields)}, got {len(items)}")
            value = dict(zip(self._fields, items, strict=False))
        given = _convert(value, dict)
        read = {
            name: hint._read_at(name, given[name], pending)
            for name, hint in zip(self._fields, self.members, strict=True)
            if name in given and not (given[name] is None and self._defaults_to_none(name))
        }
        if not is_typed_dict(self.kind):
            return _build(
                self._instance, {name: read.get(name) for name in self._fields if name in given}
            )
        if missing := self._required - given.keys():
            raise Misfit(f"Object missing required field `{min(missing)}`")
        return given | read

    def _defaults_to_none(self, name: str) -> bool:
        """`limit: int = None` is loose, but common."""
        declared = getattr(self.kind, "__dataclass_fields__", {}).get(name)
        return declared is not None and declared.default is None

    @cached_property
    def _required(self) -> set[str]:
        # `__required_keys__` misses a mark that is inside a quoted annotation.
        marks = {
            name: getattr(get_origin(hint), "_name", "") for name, hint in self._fields.items()
        }
        return {
            name
            for name, mark in marks.items()
            if mark == "Required" or (name in self.kind.__required_keys__ and mark != "NotRequired")
        }

    def _instance(self, values: dict[str, Any]) -> Any:
        fields = () if self._is_a(tuple) else dataclasses.fields(self.kind)
        later = {f.name: values.pop(f.name) for f in fields if not f.init and f.name in values}
        instance = self.kind(**values)
        for name, value in later.items():
            object.__setattr__(instance, name, value)
        return instance


def _convert(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=True)
    except msgspec.ValidationError as error:
        raise Misfit(str(error)) from None
    except UnicodeError:  # A lone surrogate, where msgspec has to read the text.
        raise Misfit("it is not valid Unicode") from None


def _build(make: Callable[[Any], Any], parts: Any) -> Any:
    """A class refuses its parts with these errors: for a missing field, or in `__post_init__`."""
    try:
        return make(parts)
    except (TypeError, ValueError) as error:
        raise Misfit(str(error)) from None
