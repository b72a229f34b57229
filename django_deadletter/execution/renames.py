"""Noticing that a deploy may have renamed an effect which has already begun."""

from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import msgspec
from msgspec import Struct

from ..errors import EffectChanged
from ..models import Effect
from ..payloads.arguments import Arguments
from ..policy.definitions import Definition
from ..policy.effect_names import literals
from ..policy.effect_names.literals import Naming

_NAMES_SHOWN = 5


class NewEffect(Struct):
    """The effect that a job was stopped at, as its row would have had it."""

    name: str
    name_digest: str
    named_by: str


def naming(name: str, definition: Definition, callers: Sequence[tuple[str, CodeType]]) -> str:
    """Return the text for `Effect.named_by`: the literal that gave this name, and its place."""
    found = literals.naming_of(name, definition.function, callers)
    return msgspec.json.encode(found).decode() if found else ""


def variable_part(name: str, named_by: str) -> str:
    """Return what is left of an effect's name without the literal that gave it."""
    for found in _decoded([named_by]).values():
        for part in found.literal:
            name = name.replace(part, " ", 1)
    return name


def names_before_hints(name: str, definition: Definition, stored: Arguments) -> list[str]:
    """
    Return the name that an effect had while its task's arguments still arrived as JSON.

    f"book:{at}" gives another text for a datetime than for the text that it was stored as.
    """
    named = stored.by_name()
    texts = dict(_texts(definition.as_hinted((), named)[1], named)) if definition.converts else {}
    for text in sorted(texts, key=len, reverse=True):
        name = name.replace(text, texts[text])
    return [name] if texts else []


def _texts(value: Any, stored: Any) -> Iterator[tuple[str, str]]:
    """Yield each converted value's text with that of its JSON, where the two differ."""
    if isinstance(value, dict | list | tuple) and isinstance(stored, dict | list):
        members = (each.values() if isinstance(each, dict) else each for each in (value, stored))
        for pair in zip(*members, strict=False):
            yield from _texts(*pair)
    elif f"{value}" != f"{stored}":
        yield f"{value}", f"{stored}"


def gone(
    named_by: Iterable[str], definition: Definition, callers: Sequence[tuple[str, CodeType]] = ()
) -> set[str]:
    """Return those `Effect.named_by` texts whose literal the running code no longer has."""
    return {
        text
        for text, naming in _decoded(named_by).items()
        if not literals.scan(definition.function, [naming.site], callers).has(naming.literal)
    }


def lost_by_deploy(
    recorded: Iterable[Effect], definition: Definition, callers: Sequence[tuple[str, CodeType]] = ()
) -> list[Effect]:
    """Return the effects, done or in doubt, that the running code can no longer name."""
    begun = [effect for effect in recorded if effect.has_begun]
    lost = gone({effect.named_by for effect in begun}, definition, callers)
    return [effect for effect in begun if effect.named_by in lost]


def check_ahead(recorded: Sequence[Effect], definition: Definition) -> None:
    """Raise `EffectChanged` in a dry run, if an effect is gone and the code has a new one."""
    if lost := lost_by_deploy(recorded, definition):
        namings = _decoded(effect.named_by for effect in recorded).values()
        code = literals.scan(definition.function, [naming.site for naming in namings])
        new = sorted(code.direct.keys() - {naming.literal for naming in namings})
        if new or code.may_name_indirectly:
            raise error(lost, ["…".join(literal) for literal in new])


def error(lost: Sequence[Effect], new_names: Sequence[str]) -> EffectChanged:
    old = ", ".join(repr(effect.name) for effect in lost[:_NAMES_SHOWN])
    new = " or ".join(map(repr, new_names[:_NAMES_SHOWN])) or "another effect"
    return EffectChanged(
        f"The code no longer has the effect {old}, which has already begun for this job. "
        f"{new} may be the same action under a new name, so the job stops before that starts. "
        f"If it is, give it aliases=[{lost[0].name!r}]. "
        "Or say which it is on the dead letter's page.",
        reason=f"effect {lost[0].name!r} is gone from the code",
    )


def _decoded(named_by: Iterable[str]) -> dict[str, Naming]:
    return {text: msgspec.json.decode(text, type=Naming) for text in named_by if text}
