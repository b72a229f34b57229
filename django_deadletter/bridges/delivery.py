"""
One message in the hands of another system's process, from its arrival to its outcome.

    delivery = Delivery(Message(...))
    if delivery.begin() is Start.RUN:
        try:
            result = delivery.call(function)
        except Exception as error:
            delivery.fail(error, retry_in=...)
            raise
        delivery.succeed()

A bridge that cannot wrap the call passes on `arguments()` and enters `running()` itself, and then
has no `atomic`. A process that sees the running one die makes a `Delivery` of the same message,
and calls `lose` or `abandon`.

A message that succeeds at once costs no query. Its row is made by `begin` if its policy needs the
gate, or else at its first effect or checkpoint, or when it fails.

A brokered message (one with a `seal`) is retried by its source, and sent again by the outbox. No
fault of ours is raised from `begin`, `succeed`, `fail`, `lose` or `abandon`. The bridge builds its
`Delivery` inside `faults.contained`, and calls `worker.outbox.send()` when its worker boots.

Any other message is parked for our own worker, under its task's policy. Here every fault is
raised, so that the consumer does not commit its offset.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from django.db.transaction import atomic
from django.utils import timezone
from msgspec.structs import replace

from .. import context, middleware, payloads
from ..arguments import Arguments
from ..envelopes import Envelope
from ..errors import ClaimLost, JobError, Skip
from ..execution import brokered, cancelling
from ..execution.atomic import run_atomically
from ..execution.failures import describe, short_reason
from ..execution.journal import Journal, account_for_doubt
from ..models import Job
from ..policy import retries
from ..policy.classification import classify
from ..records import Claim, Ending, Outcome
from ..redaction import Redactor
from ..sources import Ticket
from ..store import db, jobs
from ..worker import outbox
from . import faults
from .holding import Hold, Start
from .message import Message

__all__ = ["Delivery", "Message", "Start"]

Decide = Callable[[Claim], Outcome | None]


class Delivery:
    def __init__(self, message: Message) -> None:
        self.message, self._definition = message, message.definition
        self._hold = Hold(message)
        self._began = time.monotonic()
        # Whether it may have a row that it has not claimed.
        self._is_unsure = False
        self._committed: Outcome | None = None
        # The retry that its source has published, which the outbox may have to stand in for.
        self.successor: Message | None = None
        self._job = context.CurrentJob(
            id=None,
            task=message.definition.name,
            attempt=1,
            scheduled_at=timezone.now(),
            metadata=payloads.load(message.metadata) or {},
            _store_checkpoint=self._store_checkpoint,
            _effect=lambda *effect: self._journal.meet(*effect),
            _is_final=self._is_final,
            _redactor=self._redactor,
        )

    @property
    def claim(self) -> Claim | None:
        """None while it has no row. `retries.spent(claim.budget)` counts its failed attempts."""
        return self._hold.claim

    def begin(self, *, look: bool = False, make: bool = False) -> Start:
        """`look` for a row, if it may have been delivered before. `make` one, to count it."""
        ticket = self.message.ticket
        make = make or self.message.needs_gate or ticket.after is not None
        if not (look or make or ticket.must_claim):
            return Start.RUN
        start = Start.BUSY if ticket.must_claim else Start.RUN

        def claim() -> None:
            nonlocal start
            start, self._is_unsure = self._hold.at_start(make), False

        if self.message.is_brokered:
            self._is_unsure = True
            with faults.contained(f"{self._name} could not be claimed"):
                faults.twice(claim)
        else:
            faults.twice(claim)
        if self.claim:
            self._began = time.monotonic()
            self._job.id, self._job.attempt = str(self.claim.id), self.claim.attempts
        return start

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The message's own, with a person's edits and the task's `upgrade`. It may raise."""
        args, kwargs, claim = list(self.message.args), dict(self.message.kwargs), self.claim
        if not claim or not self.message.ticket.is_sent:
            return args, kwargs
        sealed = Job.objects.values_list("envelope", flat=True).get(pk=claim.id)
        envelope = Envelope.load(sealed or "")
        given = Arguments(args, kwargs, envelope.names).by_name()
        stored = Arguments.load(claim.payload or "", claim.secrets or "")
        stored = self._definition.upgraded(stored, claim.version)
        exact = {name: given[name] for name in envelope.opaque if name in stored.by_name()}
        stored = stored.with_values(exact)
        return stored.args, stored.kwargs

    @contextmanager
    def running(self) -> Iterator[None]:
        """Where `effect` and `current_job` work. They raise `ClaimLost` if the job is another's."""
        self._job.checkpoint = payloads.load((self.claim and self.claim.checkpoint) or "")
        with context.running_as(self._job):
            yield

    def call(self, function: Callable[..., Any]) -> Any:
        args, kwargs = self.arguments()
        returned = []

        def handler() -> Any:
            returned.append(function(*args, **kwargs))
            return self.claim and self._outcome(self.claim, Ending.SUCCEED)

        work = handler
        if self._definition.policy.atomic:
            work = partial(run_atomically, handler, self._commit) if self.claim else atomic(handler)
        with self.running():
            # Middleware expects what its `capture` gave, which a broker's message never met.
            work() if self.message.is_brokered else middleware.wrap(self._job, work)
        return returned[0]

    def next_ticket(self) -> Ticket:
        """For a retry that the source publishes as a new message."""
        ticket = self.message.ticket
        after = self.claim.attempts if self.claim else (ticket.after or 0) + 1
        return Ticket(ticket.origin, after, must_claim=self._hold.is_replay)

    def succeed(self) -> None:
        if self.claim or self._is_unsure:
            self._end(lambda claim: self._outcome(claim, Ending.SUCCEED))

    def fail(
        self, error: BaseException, retry_in: float | None = None, known: JobError | None = None
    ) -> None:
        """`retry_in` is when a broker will deliver it again. `known` overrules its category."""
        if isinstance(error, ClaimLost):
            return self._hold.release()
        if not self.message.is_brokered:
            return self._end(self._verdict(error, known, retry_in))
        with faults.contained(f"{self._name} could not be recorded"):
            return self._end(self._verdict(error, known, retry_in))
        return self._hold.release()

    def hand_back(self) -> None:
        """Its process is being stopped. If it has a row, that is queued again, uncharged."""
        if self.claim:
            self._end(lambda claim: self._outcome(claim, Ending.HAND_BACK))

    def lose(self, error: JobError, may_return: bool) -> None:
        """Its process is gone. `error` is a `Timeout` or a `WorkerLost`."""
        failure = describe(self._definition.name, error, error, Redactor())
        self._is_unsure = True
        self._end(lambda c: brokered.after_loss(c, failure, 0.0, may_return), from_lost=True)

    def let_go(self) -> None:
        """With no outcome. Its lease runs out, and a reaper takes it as lost."""
        self._hold.release()

    def abandon(self, reason: str, started: bool = False) -> None:
        """Its source has dropped it on purpose. A job is cancelled, and a replay reopens."""

        def cancel(claim: Claim) -> Outcome:
            return cancelling.ending_for(replace(claim, cancel=reason), started)

        with faults.contained(f"{self._name} could not be cancelled"):
            if self._hold.find():
                self._is_unsure = True
                self._end(cancel, from_lost=started)

    def _verdict(
        self, error: BaseException, known: JobError | None, retry_in: float | None
    ) -> Decide:
        """The error is described at once, because its frames may be cleared before the write."""
        definition, seconds = self._definition, time.monotonic() - self._began
        known = known or classify(error, definition.policy)
        if isinstance(known, Skip):
            reason = short_reason(known.reason, self._redactor())
            return lambda claim: self._outcome(claim, Ending.SKIP, reason)
        failure = describe(definition.name, error, known, self._redactor())
        if self.message.is_brokered:
            return lambda c: brokered.after_failure(c, definition, failure, seconds, retry_in)
        return lambda claim: retries.rule(definition.policy, claim, failure, seconds)

    def _end(self, decide: Decide, from_lost: bool = False) -> None:
        def record() -> None:
            claim = self._late(from_lost)
            if claim and (outcome := self._committed or decide(claim)):
                if claim.has_effects and not outcome.is_recorded and not from_lost:
                    outcome = account_for_doubt(outcome, claim, self._definition)
                outcome.limits = self._definition.policy.limits if claim.limit_digest else None
                if self.successor and outcome.ending is Ending.RETRY:
                    with suppress(ClaimLost), faults.contained(f"{self._name} keeps its arguments"):
                        Hold(self.successor).follow(claim)
                self._hold.record(outcome)

        def record_and_wake() -> None:
            # While the database is away, the lease has to outlive a write that will be repeated.
            try:
                record()
            except Exception as error:
                if not (self.message.is_brokered and db.is_outage(error)):
                    self._hold.release()
                raise
            self._hold.release()
            if self.claim and self.claim.key_scope and self.message.is_brokered:
                with suppress(Exception):  # Those that waited for its keys. Maintenance does too.
                    outbox.send_soon()

        if self.message.is_brokered:
            faults.write(self._name, record_and_wake)
        else:
            faults.twice(record_and_wake)

    def _late(self, from_lost: bool = False) -> Claim | None:
        return self._hold.late(time.monotonic() - self._began, self._is_unsure, from_lost)

    def _held(self) -> Claim:
        if (claim := self._late()) is None:
            raise ClaimLost(f"{self._name} belongs to another delivery.")
        self._job.id = str(claim.id)
        return claim

    @cached_property
    def _journal(self) -> Journal:
        claim = self._held()
        return Journal(claim, self._definition, self._stored())

    def _store_checkpoint(self, text: str) -> None:
        jobs.update_held(self._held(), checkpoint=self._stored().protect(text))

    def _is_final(self, error: BaseException) -> bool:
        if self._committed or isinstance(error, ClaimLost):
            return False
        outcome = self._verdict(error, None, None)(self._held())
        return bool(outcome and outcome.failure and outcome.ending in (Ending.DIE, Ending.SKIP))

    def _stored(self) -> Arguments:
        if self.claim:
            return Arguments.load_what_can_be(self.claim.payload or "", self.claim.secrets or "")
        return self._hold.arguments

    def _redactor(self) -> Redactor:
        versions = self._stored(), self._hold.arguments
        return Redactor.joined(map(self._definition.redactor, versions))

    def _outcome(self, claim: Claim, ending: Ending, reason: str = "") -> Outcome:
        seconds = time.monotonic() - self._began
        return Outcome(claim.id, claim.token, ending, reason=reason, seconds=seconds)

    def _commit(self, outcome: Outcome) -> None:
        outcome.is_recorded = True
        self._committed = outcome

    @property
    def _name(self) -> str:
        return f"The message {self.message.origin!r} of {self._definition.name!r}"
