"""Waits: for a time, for an event, and for the members of a gather."""

from functools import partial
from typing import Any

from django.db.models.functions import Now

from ...client import membership
from ...client.context import GatherCall, WaitCall
from ...errors import WaitExpired
from ...models import Effect
from ...payloads import encoding
from ...policy import guessable, keys
from ...store import db, entries, jobs, members
from ...store.connections import shared
from ...store.connections.baseline import in_usual_scope
from ...store.entries import Deadline
from .. import traffic
from .entries import Kind, State, Suspended
from .steps import Steps

# A deploy may leave a wait behind that the code no longer has. So many mean that a name varies.
_MOST_ABANDONED = 10


class Waits(Steps):
    # Another system's process has no way to run the handler again later.
    is_bridged = False

    def wait(self, call: WaitCall) -> Any:
        """Return an event's value or end a sleep. Raise `Suspended` while the wait lasts."""
        kind = Kind.SLEEP if call.event is None else Kind.EVENT
        with self._meeting(kind, call) as (name, digests):
            terms: dict[str, Any] = {"event": None, "event_name": None}
            if call.event:
                terms = {"event": keys.digest(call.event), "event_name": self._shown(call.event)}
            while True:
                is_unread = self._skips_reading()
                if entry := self._find(digests):
                    self._resume(entry, call, terms)
                    break
                entry = self._new_wait(kind, name, digests, call, terms)
                may_begin = self._may_begin(entry, call, is_unread)
                if may_begin and self._add(entry, Deadline(call.seconds, call.at), is_unread):
                    break
                self._read()
            if entry.state == State.WAITING:
                shared.patiently(shared.borrow()(partial(entries.end_if_over, entry)))
                self._go_on_or_suspend(entry)
            return self._ended(entry)

    def gather(self, call: GatherCall) -> tuple[int, dict[str, int]]:
        """Enqueue the members once. Return the entry's id and counts, or raise `Suspended`."""
        with self._meeting(Kind.GATHER, call) as (name, digests):
            while not (entry := self._enqueue_members(call, name, digests)):
                self._read()
            self._resume(entry, call, {"accepts_dead": call.accept_dead})
            if entry.state == State.WAITING:
                # Counting may take long, so it does not hold up the connection that slots share.
                with db.transaction(), in_usual_scope(db.connection()):
                    _end_if_over(entry)
                self._go_on_or_suspend(entry)
            return entry.pk, self._ended(entry)

    def _refuse_misuse(self, kind: Kind) -> None:
        if kind in (Kind.SLEEP, Kind.EVENT, Kind.GATHER) and (why := self._why_it_cannot_wait()):
            raise self.stop(RuntimeError(why))
        super()._refuse_misuse(kind)

    def _why_it_cannot_wait(self) -> str:
        if self.is_bridged:
            return (
                "A task that Celery, django-q2 or a stream's consumer runs cannot wait. Enqueue a "
                "job of a DeadLetterBackend to do that."
            )
        if not self._is_in_handler:
            return "A job can wait only in its handler, not in a middleware or a signal's receiver."
        if self._definition.policy.atomic:
            return "An atomic job cannot wait, as it is one transaction. Use steps for its writes."
        if db.in_transaction():
            return "A job cannot wait inside a transaction or a step, which would be rolled back."
        if traffic.watched.get():
            return "A job cannot wait inside an effect, which would be left half done."
        return ""

    def _new_wait(
        self, kind: Kind, name: str, digests: list[str], call: WaitCall, terms: dict[str, Any]
    ) -> Effect:
        if call.event and self._gives_secret_away(call.event):
            raise self.stop(ValueError(f"An event's name {guessable.PROBLEM}"))
        waiting = [each for each in (self._recorded or {}).values() if each.state == State.WAITING]
        if sum(each.name_digest not in self._used for each in waiting) >= _MOST_ABANDONED:
            problem = (
                f"The handler came to a new wait, {name!r}, in each of its runs, so it would never "
                "end. Make a wait's name from the arguments or from a step's result."
            )
            raise self.stop(RuntimeError(problem))
        entry = self._new_entry(kind, name, digests)
        vars(entry).update(terms, state=State.WAITING, due_at=None)
        return entry

    def _enqueue_members(self, call: GatherCall, name: str, digests: list[str]) -> Effect | None:
        """Return the gather's entry once its function has run, or None to read the journal."""
        is_unread, found = self._skips_reading(), self._find(digests)
        self._check_found(found, Kind.GATHER)
        if found and found.has_begun:
            return found
        entry = found or self._new_entry(Kind.GATHER, name, digests)
        # The entry is stored first, because the members refer to it.
        if not self._may_begin(entry, call, is_unread):
            return None
        if not (found or self._add(entry, Deadline(), is_unread)):
            return None

        def work() -> None:
            token = membership.gathering.set(membership.Gathering(entry.pk, self._get_claim().id))
            try:
                call.fn()
            finally:
                membership.gathering.reset(token)
            entry.state, entry.accepts_dead = State.WAITING, call.accept_dead

        is_done = self._commit(entry, work, digests, is_unread, Deadline(call.seconds, call.at))
        return entry if is_done else None

    def _resume(self, entry: Effect, call: WaitCall, terms: dict[str, Any]) -> None:
        """Bring a stored wait up to date, if another job or other code or a replay has left it."""
        if entry.state != State.WAITING:
            return
        claim, deadline = self._get_claim(), Deadline(call.seconds, call.at)
        lacks_deadline = entry.due_at is None and deadline != Deadline()
        if lacks_deadline or entry.job_id != claim.id or not terms.items() <= vars(entry).items():
            vars(entry).update(terms)
            shared.patiently(shared.borrow()(partial(entries.resume, claim, entry, deadline)))

    def _go_on_or_suspend(self, entry: Effect) -> None:
        if entry.state == State.WAITING:
            raise self._stopped_by or Suspended(entry.pk)
        # Failures before a wait do not count after it, also if the job never had to stop for it.
        if (claim := self._get_claim()).budget:
            renew = partial(jobs.update_held, claim, budget="", window_used=0, window_since=Now())
            shared.patiently(shared.borrow()(renew))
            claim.budget, claim.window_used = "", 0.0

    def _ended(self, entry: Effect) -> Any:
        if entry.state == State.DONE:
            return self._value(entry, entry.result, entry.note)
        if entry.kind == Kind.GATHER:
            message = f"The members of the gather {entry.name!r} did not all end in time."
            raise WaitExpired(message, reason="members did not end in time")
        message = f"The event {entry.event_name!r} did not come in time."
        raise WaitExpired(message, reason="event did not come in time")


def _end_if_over(gather: Effect) -> None:
    """End a gather's wait if its members have ended, which freezes the counts, or time is up."""
    tally = members.tally(gather.pk)
    if not (tally.pending or tally.has_late_member):
        counts = {"succeeded": tally.succeeded, "skipped": tally.skipped, "failed": tally.failed}
        entries.end(gather, State.DONE, encoding.to_json(counts))
    elif tally.is_due:
        entries.end(gather, State.EXPIRED)
