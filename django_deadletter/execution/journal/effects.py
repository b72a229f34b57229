"""Effects: whether each may run, and the record of what became of it."""

from functools import partial
from typing import Any

from ...client.calls import error_if_lazy
from ...client.context import EffectCall
from ...client.effects import MissingResult, dump_result
from ...errors import RETRYABLE
from ...models import Effect
from ...policy import keys
from ...policy.classification import classify
from ...policy.recognise import read_response, recognise_status
from ...store import db, effects
from ...store.connections import shared
from .. import renames, traffic
from ..endings import in_doubt
from ..failures import short_reason
from .entries import Entries, Kind, State, changed


class Effects(Entries):
    def run_effect(self, call: EffectCall) -> Any:
        """Return the effect's stored result, or settle its doubt, or perform it and record it."""
        with self._meeting(Kind.EFFECT, call) as (name, digests):
            while True:
                is_unread = self._skips_reading()
                found = self._find(digests) or self._find_from_before_hints(call.name)
                self._check_found(found, Kind.EFFECT)
                if found and found.undo != call.undo:  # The running code says how it is undone.
                    found.undo = call.undo
                    shared.patiently(partial(effects.update, [found], undo=call.undo))
                if found and found.state == State.DONE:
                    return self._value(found, found.result, found.note)
                effect = found or Effect(kind=Kind.EFFECT, name=name, name_digest=digests[0])
                effect.undo = call.undo
                effect.can_settle_itself = bool(call.repeat_within or call.reconcile)
                effect.settles_within = None if call.reconcile else call.repeat_within
                is_in_doubt = effect.state == State.STARTED
                if is_in_doubt and (confirmed := self._settle(effect, call)) is not None:
                    return self._finish(effect, confirmed)
                if began := self._begin(effect, call, is_unread):
                    return self._perform(began, call, digests, is_in_doubt)
                self._read()

    def _refuse_misuse(self, kind: Kind) -> None:
        super()._refuse_misuse(kind)
        if kind == Kind.EFFECT and (self._definition.policy.atomic or db.in_transaction()):
            problem = (
                "An effect cannot run inside a transaction, where a rollback would erase its "
                "record. From an atomic job, enqueue another job to do it."
            )
            raise self.stop(RuntimeError(problem))

    def _find_from_before_hints(self, name: str) -> Effect | None:
        if not self._earlier:
            return None
        names = renames.names_before_hints(name, self._definition, self._arguments)
        digests = [digest for digest in map(keys.digest, names) if digest not in self._used]
        if found := self._find(digests):
            self._used.add(found.name_digest)
        return found

    def _settle(self, effect: Effect, call: EffectCall) -> Any:
        """Return the result of an effect in doubt, or None if it may be repeated, or raise."""
        self._get_claim().has_effects = True  # Another job with its key may have begun it.
        try:
            # An empty answer or an error response is how a look-up says that it found nothing.
            confirmed = call.reconcile and call.reconcile(effect.key)
            if confirmed and not recognise_status(*read_response(confirmed)):
                return confirmed
            if call.repeat_within is None or effects.age(effect) > call.repeat_within:
                shared.patiently(partial(effects.note_terms, effect))
                raise in_doubt(effect.name)
        except BaseException:
            self._doubted = effect.name
            raise
        return None

    def _begin(self, effect: Effect, call: EffectCall, is_unread: bool) -> Effect | None:
        """Commit the effect's start. Return None if the stored effects have to be read first."""
        if not self._may_begin(effect, call, is_unread):
            return None
        with changed:
            self._starts += 1
        begin = partial(effects.begin, self._get_claim(), effect, self.key_use(), is_unread)
        if began := shared.patiently(begin, only_if_refused=True):
            self._needs_key_use = False
        return began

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
        if problem := error_if_lazy(result, "effect", effect.name):
            # It may be lazy about the answer to a request that it has made.
            if not (was_in_doubt or seen.may_have_acted):
                shared.patiently(withdraw)
            raise self.stop(problem)
        return self._finish(effect, result, seen.note, seen.was_all_refused)

    def _finish(self, effect: Effect, result: Any, note: str = "", is_suspect: bool = False) -> Any:
        text, problem = dump_result(result)
        note = "; ".join(filter(None, [note, problem]))
        note = note and short_reason(note, self._redactor)
        shared.patiently(partial(effects.finish, effect, self.protect(text), note, is_suspect))
        self.done.append(effect.pk)
        return self._value(effect, text, note)
