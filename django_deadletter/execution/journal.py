"""One attempt's effects: what to do on meeting each, and what unsettled ones do to its outcome."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from .. import payloads
from ..arguments import Arguments
from ..errors import Category, EffectInDoubt
from ..models import Effect
from ..policy import keys
from ..policy.definitions import Definition
from ..records import Claim, Ending, Outcome
from ..store import db, effects
from . import traffic
from .failures import describe_loss, fingerprint, short_reason

State = Effect.State
Action = Callable[[str], Any]


class Journal:
    def __init__(self, claim: Claim, definition: Definition, arguments: Arguments) -> None:
        self._claim = claim
        self._definition = definition
        self._arguments = arguments
        self._used: set[str] = set()

    def meet(
        self, name: str, fn: Action, repeat_within: float | None, reconcile: Action | None
    ) -> Any:
        digest = keys.digest(name)
        if (shown := self._definition.redactor(self._arguments).text(name)) != name:
            name = f"{shown} #{digest[:6]}"
        if db.in_transaction():
            raise RuntimeError(
                f"The effect {name!r} cannot run inside a transaction, where a rollback would "
                "erase its record. From an atomic job, enqueue another job to do it."
            )
        if digest in self._used:
            raise RuntimeError(
                f"The effect {name!r} was used twice. Give each action its own name."
            )
        self._used.add(digest)

        began = None
        while began is None:
            found = db.patiently(partial(effects.find, self._claim, self._definition.names, digest))
            if found and found.state == State.DONE:
                return payloads.load(found.result)
            if found and found.state == State.STARTED:
                self._claim.has_effects = True  # Another job with its key may have begun it.
                if reconcile and (confirmed := reconcile(found.key)) is not None:
                    return self._finish(found, confirmed)
                if repeat_within is None or effects.age(found) > repeat_within:
                    raise _doubt(name)
            settles_itself = bool(repeat_within or reconcile)
            began = effects.begin(self._claim, name, digest, found, settles_itself)

        try:
            with traffic.watch() as seen:
                result = fn(began.key)
            seen.raise_for_result(result)
        except Exception as error:
            was_in_doubt = found is not None and found.state == State.STARTED
            if not was_in_doubt and seen.proves_not_performed(error, self._definition.policy):
                db.patiently(partial(effects.withdraw, began, self._claim))
            raise
        if inspect.iscoroutine(result):
            result.close()
            effects.withdraw(began, self._claim)
            raise TypeError(f"The effect {name!r} returned a coroutine. Use `await aeffect(...)`.")
        return self._finish(began, result, seen.note)

    def _finish(self, effect: Effect, result: Any, note: str = "") -> Any:
        text, problem = payloads.dump_effect_result(result)
        note = "; ".join(filter(None, [note, problem]))
        note = note and short_reason(note, self._definition.redactor(self._arguments))
        db.patiently(partial(effects.finish, effect, self._arguments.protect(text), note))
        return payloads.load(text)


def _doubt(name: str) -> EffectInDoubt:
    message = f"The effect {name!r} began, and nobody knows whether it happened."
    return EffectInDoubt(message, reason=f"effect {name!r} in doubt")


def account_for_doubt(outcome: Outcome, claim: Claim, definition: Definition) -> Outcome:
    """A job with an unsettled effect may only go on if a later attempt could settle it."""
    if outcome.ending in (Ending.HAND_BACK, Ending.DEFER):
        return outcome
    unsettled = effects.of_job(claim, definition.names).filter(state=State.STARTED)
    if outcome.ending is Ending.CANCEL_UNSTARTED:  # Another job with its key may be at work.
        unsettled = unsettled.filter(job_id=claim.id)
    if outcome.ending is Ending.RETRY:
        unsettled = unsettled.filter(can_settle_itself=False)
    if not (names := db.patiently(lambda: list(unsettled.values_list("name", flat=True)[:1]))):
        return outcome

    failure = describe_loss(claim.task, _doubt(names[0]))
    if cause := outcome.failure:
        # What went wrong stays the error on record, because it tells a person where to look.
        reason = failure.reason
        if cause.category != Category.EFFECT_IN_DOUBT:
            reason = f"{reason} after {cause.reason}"
        group = fingerprint(failure.fingerprint, cause.fingerprint)
        failure = replace(cause, category=failure.category, reason=reason, fingerprint=group)
    owner = definition.policy.owner
    return replace(
        outcome, ending=Ending.DIE, reason=failure.reason, owner=owner, failure=failure, delay=0.0
    )
