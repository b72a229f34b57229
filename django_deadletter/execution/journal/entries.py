"""What all kinds of entry share: their names, finding them, and whether a new one may begin."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec
from django.core.exceptions import SynchronousOnlyOperation
from django.utils.asyncio import async_unsafe

from ...client import context
from ...client.context import EntryCall
from ...client.effects import MissingResult
from ...core.records import Claim
from ...errors import ClaimLost, KeyConflict
from ...models import Effect
from ...payloads import encoding
from ...payloads.arguments import Arguments
from ...payloads.redaction import Redactor, storage
from ...policy import guessable, keys
from ...policy.definitions import Definition
from ...store import db, effects, journals
from ...store.connections import shared
from .. import renames, threads
from ..conflicts import KeyCheck
from ..endings import in_doubt
from .fallbacks import Fallbacks, refusal_to_repeat
from .unawaited import Unawaited

Kind = Effect.Kind
State = Effect.State

# After a task's rename there may be a row for each of its names. The most that is known decides.
_MOST_KNOWN_FIRST = [State.DONE, State.STARTED, State.EXPIRED, State.WAITING, State.NOT_PERFORMED]
# Entries of these kinds do work. They share their names, and are checked for renames.
_WORK = (Kind.EFFECT, Kind.STEP, Kind.GATHER)
# This guards the fields of all journals. A lock for each would slow jobs that have no entries.
changed = threading.Condition()


class Suspended(BaseException):
    """
    Ends an attempt whose handler has come to a wait.

    It is not an `Exception`, so that a handler's own `except Exception` does not carry on.
    """

    def __init__(self, entry: int) -> None:
        super().__init__("The job waits. Its handler will run again from the top.")
        self.entry = entry


class Entries:
    """One attempt's view of the journal. A bridge makes the job's row at the first `get_claim`."""

    def __init__(self, get_claim: Callable[[], Claim], definition: Definition) -> None:
        self._get_claim = get_claim
        self._definition = definition
        self.secrets: set[str] = set()
        self.on_new_secrets: Callable[[], None] | None = None
        # The digests of the names that this attempt has used, of those that were refused and so
        # may be tried again, and how many entries still run.
        self._used: set[str] = set()
        self._refused: set[str] = set()
        self._running = 0
        self._stopped_by: BaseException | None = None
        # The name of an effect that this attempt has left in doubt.
        self._doubted = ""
        # The stored entries by the digest of their name, once the handler has called one.
        self._recorded: dict[str, Effect] | None = None
        # Those from before this attempt, until they have been checked for a rename.
        self._earlier: list[Effect] = []
        # Whether the job is only assumed to have had none. Each start then checks that.
        self._is_unread = False
        # How many starts this attempt has tried to write, and the ids of those that are done.
        self._starts = 0
        self.done: list[int] = []
        self._needs_key_use = True
        # It is made for the first async call.
        self._unawaited: Unawaited | None = None
        self._is_in_handler = False
        self.pid = os.getpid()

    def __enter__(self) -> None:
        threads.carry_jobs()
        self._is_in_handler = True

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self._running:
            with changed:
                changed.wait_for(lambda: not self._running)
        self._is_in_handler = False
        if error and self._used:
            self._fallbacks.end(error)
        if self._unawaited and (problem := self._unawaited.at_end(error)):
            self.stop(problem)
        if self._stopped_by and self._stopped_by is not error and not isinstance(error, ClaimLost):
            raise self._stopped_by

    def stop(self, error: Exception) -> Exception:
        """Make the attempt fail with this error, even if the handler catches it, and return it."""
        self._stopped_by = self._stopped_by or error
        return error

    def expect_await(self, coroutine: Any, name: object) -> None:
        """Note an async call, which fails the attempt if the handler does not await it."""
        with changed:
            self._unawaited = self._unawaited or Unawaited(self._definition.function, self._shown)
        self._unawaited.add(coroutine, name)

    def check_key(self) -> None:
        """Raise `KeyConflict` if the job's key was used with other arguments, or was undone."""
        if (claim := self._get_claim()).key_was_used:
            if not claim.duplicate_of:
                self._read()
            self._key.check()

    def key_use(self) -> str:
        """Return what to store with the job's key, at its success or its first entry."""
        return self._key.to_store() if self._needs_key_use and self._get_claim().key_digest else ""

    @property
    def has_no_doubt(self) -> bool:
        """Whether every effect of the job is known to be done, without asking the database."""
        return self._is_unread and self._starts == len(self.done)

    def protect(self, text: str) -> str:
        """Return JSON for storing, encrypted if it has a secret of the job or of its effects."""
        known = {*self._arguments.inherited, *self.secrets}
        return replace(self._arguments, inherited=known).protect(text)

    @contextmanager
    def _meeting(self, kind: Kind, call: EntryCall) -> Iterator[tuple[str, list[str]]]:
        """Yield a call's name as people may see it, and its digests. The attempt waits for it."""
        # This comes before any lock, which another thread may have held at the fork.
        if os.getpid() != self.pid:
            raise RuntimeError(f"This {kind} cannot run in a process that its handler has forked.")
        prefix = "" if kind in _WORK else f"{kind}\0"
        digests = [keys.digest(prefix + name) for name in (call.name, *call.aliases)]
        with changed:
            self._running += 1
        try:
            with _own_connection():
                self._refuse_misuse(kind)
                name = self._use_name(kind, call.name, digests)
                shared.patiently(self._get_claim, only_if_refused=True)
                yield name, digests
        except (ClaimLost, Suspended) as error:
            # It may be swallowed, as in another thread.
            self._stopped_by = error if isinstance(error, ClaimLost) else self._stopped_by or error
            raise
        finally:
            with changed:
                self._running -= 1
                changed.notify_all()

    def _refuse_misuse(self, kind: Kind) -> None:
        """Raise if an entry of this kind cannot be recorded from here."""
        try:
            _check_is_sync()
        except SynchronousOnlyOperation:
            call = "wait_for" if kind == Kind.EVENT else kind
            problem = f"{call}() cannot be called from async code. Use `await a{call}(...)`."
            raise self.stop(RuntimeError(problem)) from None

    def _use_name(self, kind: Kind, name: str, digests: list[str]) -> str:
        name = self._shown(name)
        with changed:
            if any(d in self._used and d not in self._refused for d in digests):
                what = "wait for" if kind == Kind.EVENT else kind
                problem = f"The {what} {name!r} was used twice. Give each action its own name."
                raise self.stop(RuntimeError(problem))
            self._used.update(digests)
            self._refused.difference_update(digests)
        return name

    def _shown(self, name: str) -> str:
        shown = self._redactor.text(name)
        return name if shown == name else f"{shown} #{keys.digest(name)[:6]}"

    def _skips_reading(self) -> bool:
        """Return whether to assume that the job has no earlier entries, which saves a query."""
        claim = self._get_claim()
        with changed:
            if self._recorded is None and journals.may_skip_reading(claim):
                self._recorded, self._is_unread = {}, True
            return self._is_unread

    def _find(self, digests: list[str]) -> Effect | None:
        def look(recorded: dict[str, Effect]) -> Effect | None:
            found = (recorded[digest] for digest in digests if digest in recorded)
            return min(found, key=_how_little_is_known, default=None)

        if self._recorded is None:
            return look(self._read())
        found = look(self._recorded)
        # A worker that lost the job may have finished it since.
        return look(self._read()) if found and found.state == State.STARTED else found

    def _check_found(self, found: Effect | None, kind: Kind) -> None:
        """Raise if a stored entry has to fail as it did before, or is of another kind."""
        if found and (refusal := refusal_to_repeat(found, self._recorded or {})):
            self._fallbacks.add(refusal, None)
            raise refusal
        # An effect that is done may have become a step, or the other way round.
        is_same_work = found and found.state == State.DONE and Kind.GATHER not in (found.kind, kind)
        if found and found.kind != kind and not is_same_work:
            problem = f"The {kind} {found.name!r} has the name of an earlier {found.kind}."
            raise self.stop(RuntimeError(problem))

    def _read(self) -> dict[str, Effect]:
        read = partial(journals.read, self._get_claim(), self._definition.names)
        rows = sorted(shared.patiently(read), key=_how_little_is_known)
        if undone := next((row for row in rows if row.undo_job), None):
            raise self.stop(_undone(undone))
        recorded = {effect.name_digest: effect for effect in reversed(rows)}
        with changed:
            if is_first := self._recorded is None or self._is_unread:
                self._earlier = rows
            self._recorded, self._is_unread = recorded, False
        has_begun = is_first and any(row.has_begun for row in rows)
        if has_begun and not self._key.earlier:
            # Nothing tells what those entries were done with, so no later job may be compared.
            self._needs_key_use = False
        return recorded

    def _check_awaited(self) -> None:
        """Raise if the handler has dropped an async call without awaiting it."""
        if self._unawaited and (problem := self._unawaited.dropped()):
            raise self.stop(problem)

    def _may_begin(self, entry: Effect, call: EntryCall, is_unread: bool) -> bool:
        """Raise if an entry must not begin. Return False if the journal has to be read first."""
        if self._stopped_by:
            raise self._stopped_by
        if self._doubted:
            raise in_doubt(self._doubted)
        self._check_awaited()
        if entry.kind in _WORK and self._unawaited and (problem := self._unawaited.passed_wait()):
            raise self.stop(problem)
        if entry.state != State.STARTED:
            if entry.kind in _WORK:
                entry.named_by = renames.naming(call.name, self._definition, call.callers)
            if not entry.pk and self._gives_secret_away(call.name, entry.named_by):
                if is_unread:
                    return False
                whose = "An effect's" if entry.kind == Kind.EFFECT else "This"
                raise self.stop(ValueError(f"{whose} name {guessable.PROBLEM}"))
            if entry.kind in _WORK:
                self._check_for_rename(entry, call)
        self._fallbacks.begin(entry, call.handling)
        return True

    def _gives_secret_away(self, name: str, named_by: str = "") -> bool:
        """Return whether a reader could find a secret by guessing from a name's digest."""
        if not (secret_args := self._definition.policy.secret_args):
            return False
        secrets = map(self._arguments.by_name().get, secret_args)
        return guessable.is_in_text(renames.variable_part(name, named_by), secrets)

    def _check_for_rename(self, new: Effect, call: EntryCall) -> None:
        # One that was refused is not new to the effects before it. It is to those after it, which
        # another release may have begun in its place.
        later = [effect for effect in self._earlier if effect.pk > (new.pk or 0)]
        unused = [effect for effect in later if effect.name_digest not in self._used]
        if lost := renames.lost_by_deploy(unused, self._definition, call.callers):
            successor = renames.NewEffect(new.name, new.name_digest, new.named_by)
            text = msgspec.json.encode(successor).decode()
            shared.patiently(partial(effects.update, lost, successor=text))
            raise self.stop(renames.error(lost, [new.name]))
        # The code cannot change within an attempt, so each is checked once.
        self._earlier = [effect for effect in self._earlier if effect.pk <= (new.pk or 0)]

    def _value(self, effect: Effect, result: str, note: str) -> Any:
        if not result:
            return MissingResult(effect.name, note, self.stop)
        self.learn_secrets(value := encoding.load(result))
        return value

    def learn_secrets(self, value: Any) -> None:
        """Mask from now on the recognised secrets in a value that the handler is given."""
        if new := storage.named_secrets({"": [value]}) - self.secrets:
            self.secrets |= new
            if self.on_new_secrets:
                self.on_new_secrets()

    @cached_property
    def _fallbacks(self) -> Fallbacks:
        return Fallbacks()

    @cached_property
    def _key(self) -> KeyCheck:
        return KeyCheck(self._get_claim(), self._definition)

    @cached_property
    def _arguments(self) -> Arguments:
        claim = self._get_claim()
        return Arguments.load_what_can_be(claim.payload or "", claim.secrets or "")

    @cached_property
    def _redactor(self) -> Redactor:
        return self._definition.redactor(self._arguments)


@async_unsafe
def _check_is_sync() -> None:
    """Raise where Django would refuse a query, because an event loop runs in this thread."""


def _undone(effect: Effect) -> KeyConflict:
    return KeyConflict(
        f"The effect {effect.name!r} was undone by job {effect.undo_job}, so nothing runs under "
        "this key again. If the work is wanted, enqueue it with another key.",
        reason="the work under its key was undone",
    )


def _how_little_is_known(effect: Effect) -> int:
    return _MOST_KNOWN_FIRST.index(State(effect.state))


@contextmanager
def _own_connection() -> Iterator[None]:
    """Close the connection that an entry opens in another thread, where nothing else would."""
    connection = db.connection()
    is_new = connection.connection is None and not hasattr(context.this_thread, "runs_jobs")
    try:
        yield
    finally:
        if is_new:
            connection.close()
