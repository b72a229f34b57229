"""
An entry that a handler began while it was handling an effect's refusal or a step's error.

If a later attempt tried the refused effect again, both could happen, and two providers would each
have charged. So that attempt gets the same refusal, and takes the same way.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
from django.utils.module_loading import import_string
from msgspec import Struct

from ...errors import JobError
from ...models import Effect
from ...policy.classification import cause_chain
from ...store import effects
from ...store.connections import shared


class Refusal(Struct):
    """The text of `Effect.refusal`."""

    # The paths of the error's class and of its bases.
    classes: list[str]
    # The `name_digest` of each effect that began in its place.
    fallbacks: list[str]


class Fallbacks:
    """The refusals that one attempt has met."""

    def __init__(self) -> None:
        self._failures: list[tuple[BaseException, Effect | None]] = []
        # What began in the place of each refusal, by the refusal's index in `_failures`.
        self._begun: dict[int, list[str]] = {}

    def add(self, error: BaseException, refused: Effect | None) -> None:
        """Note that an effect has raised. `refused` is that effect, if it was not performed."""
        self._failures.append((error, refused))

    def begin(self, effect: Effect, handling: BaseException | None) -> None:
        """Mark the effects whose refusal the handler is handling as `effect` begins."""
        for index, (error, refused) in enumerate(self._failures):
            is_other = refused and refused.name_digest != effect.name_digest
            if refused and is_other and any(link is error for link in _context_chain(handling)):
                classes = [f"{c.__module__}.{c.__qualname__}" for c in type(error).__mro__]
                begun = self._begun.setdefault(index, [])
                begun.append(effect.name_digest)
                _write(refused, msgspec.json.encode(Refusal(classes, begun)).decode())

    def end(self, raised: BaseException) -> None:
        """Unmark a refusal that ends the attempt: what ran meanwhile was no fallback."""
        chain = list(cause_chain(raised))
        is_own = isinstance(raised, JobError) and all(raised is not e for e, _ in self._failures)
        chain += [raised.__context__] if is_own and raised.__context__ else []
        for error, refused in (self._failures[index] for index in self._begun):
            if refused and any(link is error for link in chain):
                _write(refused, "")


def refusal_to_repeat(effect: Effect, recorded: Mapping[str, Effect]) -> Exception | None:
    """Return an error like the one that this effect was refused with, if its fallback has begun."""
    if effect.state != Effect.State.NOT_PERFORMED or not effect.refusal:
        return None
    refusal = msgspec.json.decode(effect.refusal, type=Refusal)
    begun = (recorded[digest] for digest in refusal.fallbacks if digest in recorded)
    fallback = next((e for e in begun if e.state != Effect.State.NOT_PERFORMED), None)
    if fallback is None:
        return None
    message = (
        f"The {effect.kind} {effect.name!r} was refused in an earlier attempt, and "
        f"{fallback.name!r} began in its place, so it is not tried again."
    )
    for path in refusal.classes:
        with suppress(ImportError, TypeError):
            if issubclass(kind := import_string(path), Exception):
                # Without its own constructor, whose arguments are not known.
                error: Exception = kind.__new__(kind)
                error.args = (message,)
                error.add_note(message)
                return error
    return RuntimeError(message)


def _context_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _write(effect: Effect, refusal: str) -> None:
    shared.patiently(lambda: effects.update([effect], refusal=refusal))
