"""One attempt's effects: whether each may run, and the record of what became of it."""

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from types import GeneratorType
from typing import Any

import msgspec

from ..client import context
from ..client.context import EffectCall
from ..client.effects import MissingResult, dump_result
from ..core.records import Claim
from ..errors import RETRYABLE, ClaimLost
from ..models import Effect
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor, storage
from ..policy import guessable, keys
from ..policy.classification import classify
from ..policy.definitions import Definition
from ..policy.recognise import read_response, recognise_status
from ..store import db, effects
from ..store.connections import shared
from . import renames, threads, traffic
from .conflicts import KeyCheck
from .endings import in_doubt
from .failures import short_reason
from .fallbacks import Fallbacks, refusal_to_repeat

State = Effect.State

# After a task's rename there may be a row for each of its names. The most that is known decides.
_MOST_KNOWN_FIRST = [State.DONE, State.STARTED, State.NOT_PERFORMED]
# This guards the fields of all journals. A lock for each would slow jobs that have no effects.
_changed = threading.Condition()


class Journal:
    """
    Runs the effects of one attempt, and records each before and after it runs.

    It is a context manager around the handler, whose threads may all call `run_effect`.
    A bridge makes the job's row only when `get_claim` is first called.
    """

    def __init__(self, get_claim: Callable[[], Claim], definition: Definition) -> None:
        self._get_claim = get_claim
        self._definition = definition
        self.secrets: set[str] = set()
        self.on_new_secrets: Callable[[], None] | None = None
        # The digests of the names that this attempt has used, of those that were refused and so
        # may be tried again, and how many effects still run.
        self._used: set[str] = set()
        self._refused: set[str] = set()
        self._running = 0
        self._stopped_by: BaseException | None = None
        # The name of an effect that this attempt has left in doubt.
        self._doubted = ""
        # The stored effects by the digest of their name, once the handler has called one.
        self._recorded: dict[str, Effect] | None = None
        # Those from before this attempt, until they have been checked for a rename.
        self._earlier: list[Effect] = []
        # Whether the job is only assumed to have had none. Each start then checks that.
        self._is_unread = False
        # How many starts this attempt has tried to write, and the ids of those that are done.
        self._starts = 0
        self.done: list[int] = []
        self._needs_key_use = True
        self.pid = os.getpid()

    def __enter__(self) -> None:
        threads.carry_jobs()

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self._running:
            with _changed:
                _changed.wait_for(lambda: not self._running)
        if error and self._used:
            self._fallbacks.end(error)
        if self._stopped_by and self._stopped_by is not error and not isinstance(error, ClaimLost):
            raise self._stopped_by

    def stop(self, error: Exception) -> Exception:
        """Make the attempt fail with this error, even if the handler catches it, and return it."""
        self._stopped_by = self._stopped_by or error
        return error

    def check_key(self) -> None:
        """Raise `KeyConflict` if the job's key was used with other arguments."""
        if self._get_claim().key_was_used:
            self._key.check()

    def key_use(self) -> str:
        """Return what to store with the job's key, at its success or its first effect."""
        return self._key.to_store() if self._needs_key_use and self._get_claim().key_digest else ""

    @property
    def has_no_doubt(self) -> bool:
        """Whether every effect of the job is known to be done, without asking the database."""
        return self._is_unread and self._starts == len(self.done)

    def run_effect(self, call: EffectCall) -> Any:
        """Return the effect's stored result, or settle its doubt, or perform it and record it."""
        digests = [keys.digest(name) for name in (call.name, *call.aliases)]
        with self._counted(), _own_connection():
            name = self._admit(call, digests)
            shared.patiently(self._get_claim, only_if_refused=True)
            while True:
                is_unread = self._skips_reading()
                found = self._find(digests) or self._find_from_before_hints(call.name)
                if found and (refusal := refusal_to_repeat(found, self._recorded or {})):
                    self._fallbacks.add(refusal, None)
                    raise refusal
                if found and found.state == State.DONE:
                    return self._value(found, found.result, found.note)
                effect = found or Effect(name=name, name_digest=digests[0])
                effect.can_settle_itself = bool(call.repeat_within or call.reconcile)
                effect.settles_within = None if call.reconcile else call.repeat_within
                is_in_doubt = effect.state == State.STARTED
                if is_in_doubt and (confirmed := self._settle(effect, call)) is not None:
                    return self._finish(effect, confirmed)
                if began := self._begin(effect, call, is_unread):
                    return self._perform(began, call, digests, is_in_doubt)
                self._read()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        """Make the attempt wait for this effect, which is no doubt while it still runs."""
        with _changed:
            self._running += 1
        try:
            yield
        except ClaimLost as lost:
            self._stopped_by = lost  # The error may be swallowed in another thread.
            raise
        finally:
            with _changed:
                self._running -= 1
                _changed.notify_all()

    def _admit(self, call: EffectCall, digests: list[str]) -> str:
        """Refuse a call that cannot be recorded. Return the name as people may see it."""
        if os.getpid() != self.pid:
            raise RuntimeError("An effect cannot run in a process that its handler has forked.")
        if self._definition.policy.atomic or db.in_transaction():
            problem = (
                "An effect cannot run inside a transaction, where a rollback would erase its "
                "record. From an atomic job, enqueue another job to do it."
            )
            raise self.stop(RuntimeError(problem))
        name = call.name
        if (shown := self._redactor.text(name)) != name:
            name = f"{shown} #{digests[0][:6]}"
        with _changed:
            if any(d in self._used and d not in self._refused for d in digests):
                problem = f"The effect {name!r} was used twice. Give each action its own name."
                raise self.stop(RuntimeError(problem))
            self._used.update(digests)
            self._refused.difference_update(digests)
        return name

    def _skips_reading(self) -> bool:
        """Return whether to assume that the job has no earlier effects, which saves a query."""
        claim = self._get_claim()
        with _changed:
            if self._recorded is None and effects.may_skip_reading(claim):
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

    def _find_from_before_hints(self, name: str) -> Effect | None:
        if not self._earlier:
            return None
        names = renames.names_before_hints(name, self._definition, self._arguments)
        digests = [digest for digest in map(keys.digest, names) if digest not in self._used]
        if found := self._find(digests):
            self._used.add(found.name_digest)
        return found

    def _read(self) -> dict[str, Effect]:
        read = partial(effects.read, self._get_claim(), self._definition.names)
        rows = sorted(shared.patiently(read), key=_how_little_is_known)
        recorded = {effect.name_digest: effect for effect in reversed(rows)}
        with _changed:
            if is_first := self._recorded is None or self._is_unread:
                self._earlier = rows
            self._recorded, self._is_unread = recorded, False
        has_begun = is_first and any(row.state != State.NOT_PERFORMED for row in rows)
        if has_begun and not self._key.earlier:
            # Nothing tells what those effects were done with, so no later job may be compared.
            self._needs_key_use = False
        return recorded

    def _settle(self, effect: Effect, call: EffectCall) -> Any:
        """Return the result of an effect in doubt, or None if it may be repeated, or raise."""
        self._get_claim().has_effects = True  # Another job with its key may have begun it.
        try:
            # An empty answer or an error response is how a look-up says that it found nothing.
            confirmed = call.reconcile and call.reconcile(effect.key)
            if confirmed and not recognise_status(*read_response(confirmed)):
                return confirmed
            if call.repeat_within is None or effects.age(effect) > call.repeat_within:
                effects.note_terms(effect)
                raise in_doubt(effect.name)
        except BaseException:
            self._doubted = effect.name
            raise
        return None

    def _begin(self, effect: Effect, call: EffectCall, is_unread: bool) -> Effect | None:
        """Commit the effect's start. Return None if the stored effects have to be read first."""
        if self._stopped_by:
            raise self._stopped_by
        if self._doubted:
            raise in_doubt(self._doubted)
        if effect.state != State.STARTED:
            effect.named_by = renames.naming(call.name, self._definition, call.callers)
            if self._names_a_secret(effect, call):
                if is_unread:
                    return None
                raise self.stop(ValueError(f"An effect's name {guessable.PROBLEM}"))
            self._check_for_rename(effect, call)
        self._fallbacks.begin(effect, call.handling)
        with _changed:
            self._starts += 1
        begin = partial(effects.begin, self._get_claim(), effect, self.key_use(), is_unread)
        if began := shared.patiently(begin, only_if_refused=True):
            self._needs_key_use = False
        return began

    def _names_a_secret(self, effect: Effect, call: EffectCall) -> bool:
        """Return whether a reader could find a secret by guessing from a new effect's name."""
        if effect.pk or not (secret_args := self._definition.policy.secret_args):
            return False
        secrets = map(self._arguments.by_name().get, secret_args)
        return guessable.is_in_text(renames.variable_part(call.name, effect.named_by), secrets)

    def _check_for_rename(self, new: Effect, call: EffectCall) -> None:
        # One that was refused is not new to the effects before it. It is to those after it, which
        # another release may have begun in its place.
        later = [effect for effect in self._earlier if effect.pk > (new.pk or 0)]
        unused = [effect for effect in later if effect.name_digest not in self._used]
        if lost := renames.lost_by_deploy(unused, self._definition, call.callers):
            successor = renames.NewEffect(new.name, new.name_digest, new.named_by)
            effects.update(lost, successor=msgspec.json.encode(successor).decode())
            raise self.stop(renames.error(lost, [new.name]))
        # The code cannot change within an attempt, so each is checked once.
        self._earlier = [effect for effect in self._earlier if effect.pk <= (new.pk or 0)]

    def _perform(
        self, effect: Effect, call: EffectCall, digests: list[str], was_in_doubt: bool
    ) -> Any:
        policy, withdraw = (
            self._definition.policy,
            partial(effects.withdraw, effect, self._get_claim()),
        )
        try:
            with traffic.watch() as seen:
                result = call.fn(effect.key)
            if not isinstance(result, MissingResult):
                seen.raise_for_result(result)
        except BaseException as error:
            if was_in_doubt or not seen.proves_not_performed(error, policy):
                self._doubted = effect.name
                self._fallbacks.add(error, None)
            else:
                # A provider answers a key that it has refused with the same refusal.
                category = classify(error, policy).category
                is_retried = category in RETRYABLE or category in policy.max_attempts
                shared.patiently(partial(withdraw, not (is_retried or effect.was_in_doubt)))
                self._fallbacks.add(error, effect)
                self._refused.update(digests)
            raise
        if inspect.iscoroutine(result) or isinstance(result, GeneratorType | map):
            if not isinstance(result, map):
                result.close()
            if not was_in_doubt:
                shared.patiently(withdraw)
            problem = (
                f"The effect {effect.name!r} returned a {type(result).__name__} whose work has not "
                "run. Make a list of a lazy result, or use `await aeffect(...)` for a coroutine."
            )
            raise self.stop(TypeError(problem))
        return self._finish(effect, result, seen.note, seen.was_all_refused)

    def _finish(self, effect: Effect, result: Any, note: str = "", is_suspect: bool = False) -> Any:
        text, problem = dump_result(result)
        note = "; ".join(filter(None, [note, problem]))
        note = note and short_reason(note, self._redactor)
        shared.patiently(partial(effects.finish, effect, self.protect(text), note, is_suspect))
        self.done.append(effect.pk)
        return self._value(effect, text, note)

    def _value(self, effect: Effect, result: str, note: str) -> Any:
        if not result:
            return MissingResult(effect.name, note, self)
        value = encoding.load(result)
        if new := storage.named_secrets({"": [value]}) - self.secrets:
            self.secrets |= new
            if self.on_new_secrets:
                self.on_new_secrets()
        return value

    def protect(self, text: str) -> str:
        """Return JSON for storing, encrypted if it has a secret of the job or of its effects."""
        known = {*self._arguments.inherited, *self.secrets}
        return replace(self._arguments, inherited=known).protect(text)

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


def _how_little_is_known(effect: Effect) -> int:
    return _MOST_KNOWN_FIRST.index(State(effect.state))


@contextmanager
def _own_connection() -> Iterator[None]:
    """Close the connection that an effect opens in another thread, where nothing else would."""
    connection = db.connection()
    is_new = connection.connection is None and not hasattr(context.this_thread, "runs_jobs")
    try:
        yield
    finally:
        if is_new:
            connection.close()
