"""
Reading the string literals in one function, and how the function uses each.

This reads bytecode and not source, because a deploy may replace the files under a running worker.
"""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from types import CodeType

from msgspec import Struct

# The fixed parts of a text: ("order:", ":charge") for f"order:{pk}:charge".
Literal = tuple[str, ...]

_CALLED = ("effect", "aeffect")
# Other code has these names too, as in `asyncio.gather(...)` or a loop's `step`.
_ALSO_CALLED = ("step", "astep", "gather", "agather")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[sdr]")
# The instructions that take a constant as a dictionary's key or as a keyword's name.
_TAKE_KEYS = ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "MAP_ADD", "BINARY_SUBSCR", "STORE_SUBSCR")
_TAKE_ITEMS = ("BUILD_LIST", "BUILD_TUPLE", "LIST_EXTEND")


class CodeFacts(Struct):
    """What one function refers to and which literals it has, including its inner functions."""

    # The globals and attributes that it reads, and the modules that it imports.
    names: frozenset[str]
    imports: frozenset[str]
    # Its literals: the first arguments of `effect`, those that could be passed on to one, and
    # those in lists and tuples.
    direct: frozenset[Literal]
    indirect: frozenset[Literal]
    listed: frozenset[Literal]
    has_indirect_calls: bool
    passes_aliases: bool


@lru_cache(10_000)
def read_code(code: CodeType) -> CodeFacts:
    body = _Instructions(code)
    first_arguments = list(body.first_arguments())
    values = list(body.values())
    keywords = (item for c in code.co_consts for item in (c if type(c) is tuple else [c]))
    found = CodeFacts(
        names=frozenset(code.co_names),
        imports=frozenset(body.imports()),
        direct=frozenset(filter(None, first_arguments)),
        indirect=frozenset(literal for literal, _ in values),
        listed=frozenset(literal for literal, is_listed in values if is_listed),
        has_indirect_calls=() in first_arguments,
        passes_aliases=any(type(item) is str and item == "aliases" for item in keywords),
    )
    for inner in (read_code(c) for c in code.co_consts if type(c) is CodeType):
        found = CodeFacts(
            *(getattr(found, n) | getattr(inner, n) for n in CodeFacts.__struct_fields__)
        )
    return found


def parts_of(template: str) -> Literal:
    """Split a text at the placeholders of `format` and `%`."""
    return tuple(filter(None, _PLACEHOLDER.split(template)))


class _Instructions:
    """One function's instructions, with the depth of the stack after each."""

    def __init__(self, code: CodeType) -> None:
        self._steps = [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]
        changes = (dis.stack_effect(step.opcode, step.arg, jump=False) for step in self._steps)
        self._depths = list(accumulate(changes))

    def imports(self) -> Iterator[str]:
        for index, step in enumerate(self._steps):
            if step.opname == "IMPORT_NAME":
                level, names = (before.argval for before in self._steps[index - 2 : index])
                yield (module := "." * level + step.argval)
                # Each of the names may be a module too.
                yield from (f"{module}{'.' if step.argval else ''}{name}" for name in names or ())

    def first_arguments(self) -> Iterator[Literal]:
        """Yield for each call of ours the literal of its name, or () if that has no words."""
        for index, step in enumerate(self._steps):
            is_load = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
            if is_load and step.argval in (*_CALLED, *_ALSO_CALLED):
                literal = self._text_at(index + 1 + (self._steps[index + 1].opname == "PUSH_NULL"))
                if any(map(str.isalnum, "".join(literal))):
                    yield literal
                elif step.argval in _CALLED or step.opname == "LOAD_GLOBAL":
                    yield ()

    def values(self) -> Iterator[tuple[Literal, bool]]:
        """Yield each literal that is used as a value, and whether it is in a list or a tuple."""
        for index, step in enumerate(self._steps):
            if step.opname != "LOAD_CONST":
                continue
            user = self._user_of(index)
            if self._is_joined(index):
                start = index
                while start and _starts_within(self._steps[start - 1], self._steps[user]):
                    start -= 1
                if literal := self._text_at(start):
                    yield literal, self._steps[self._user_of(user)].opname in _TAKE_ITEMS
            elif not self._is_key(index):
                items = step.argval if type(step.argval) in (tuple, frozenset) else [step.argval]
                is_listed = items is step.argval or self._steps[user].opname in _TAKE_ITEMS
                texts = (parts_of(item) for item in items if type(item) is str)
                yield from ((literal, is_listed) for literal in texts if literal)

    def _text_at(self, start: int) -> Literal:
        """Return the fixed parts of the expression that begins at this instruction."""
        first, end = self._steps[start], start
        # An f-string or a sum ends with the last instruction that joins and whose source has it.
        for index in range(start + 1, len(self._steps)):
            if self._depths[index] <= self._depths[start - 1]:
                break
            if _joins(self._steps[index]) and _starts_within(first, self._steps[index]):
                end = index
        return tuple(
            part
            for index, step in enumerate(self._steps[start : end + 1], start)
            if step.opname == "LOAD_CONST" and type(step.argval) is str
            if end == start or self._is_joined(index) or self._steps[index + 1].argval == "format"
            for part in parts_of(step.argval)
        )

    def _user_of(self, index: int) -> int:
        """Return the instruction that takes the constant at `index` off the stack."""
        later = range(index + 1, len(self._steps))
        return next((n for n in later if self._depths[n] <= self._depths[index]), index)

    def _is_joined(self, index: int) -> bool:
        is_text = type(self._steps[index].argval) is str
        return is_text and _joins(self._steps[self._user_of(index)])

    def _is_key(self, index: int) -> bool:
        user = self._steps[self._user_of(index)]
        if user.opname == "CALL_KW":  # Its other constants are the arguments.
            return self._user_of(index) == index + 1
        return user.opname in _TAKE_KEYS or user.argrepr == "[]"


def _joins(step: dis.Instruction) -> bool:
    return step.opname == "BUILD_STRING" or (step.opname == "BINARY_OP" and step.argrepr == "+")


def _starts_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether an instruction's source begins no earlier than that of a later one."""
    starts = [(p.lineno, p.col_offset) for step in (outer, inner) if (p := step.positions)]
    return None not in (*starts[0], *starts[1]) and starts[0] <= starts[1]
