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
fault of ours is raised from `begin`, `succeed`, `fail`, `lose` or `abandon`: what the database
cannot take goes to the `spool`. `call` raises in place of a task that would run unprotected. When
its worker boots, the bridge calls `worker.outbox.send()` and `spool.watch()`.

Any other message is parked for our own worker, under its task's policy. Here every fault is
raised, so that the consumer does not commit its offset.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.db import connections
from django.db.transaction import atomic
from django.utils import timezone

from ..client import context, middleware
from ..core.records import Claim, Ending, Outcome
from ..errors import ClaimLost, JobError, KeyConflict, Skip, Transient
from ..execution.atomic import run_atomically
from ..execution.failures import describe, short_reason
from ..execution.journal import Journal
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor
from ..policy.classification import classify
from ..policy.sources import Ticket
from ..store import db, gate, jobs
from . import faults, spool
from .holding import Hold, Start
from .message import Message
from .reports import Report

__all__ = ["Delivery", "Message", "Start"]

# How long a report's own thread is waited for. On SQLite the task's transaction may hold it up.
_THREAD_SECONDS = 1.0


class Delivery:
    def __init__(self, message: Message, hold: Hold | None = None) -> None:
        self.message, self._definition = message, message.definition
        self._hold = hold or Hold(message)
        self._is_committed = False
        self._key_use = ""
        # Whether the database or the spool has its outcome.
        self.is_kept = False
        # Ends a wait for the database. Only a source that will deliver it again may set it.
        self.is_stopping: Callable[[], bool] = lambda: False
        # The retry that its source has published, which the outbox may have to stand in for.
        self.successor: Message | None = None
        # The task's threads may each be the first to need its row.
        self._holding = threading.Lock()
        self._journal = Journal(self._held, self._definition)
        self._job = context.CurrentJob(
            id=None,
            task=message.definition.name,
            attempt=1,
            scheduled_at=timezone.now(),
            metadata=encoding.load(message.metadata) or {},
            _store_checkpoint=self._store_checkpoint,
            _journal=self._journal,
            _is_final=self._is_final,
            _redactor=self._redactor,
        )

    @property
    def claim(self) -> Claim | None:
        """None while it has no row. `retries.spent(claim.budget)` counts its failed attempts."""
        return self._hold.claim

    @property
    def is_duplicate(self) -> bool:
        return self._hold.is_duplicate

    def begin(self, *, look: bool = False, make: bool = False) -> Start:
        """`look` for a row, if it may have been delivered before. `make` one, to count it."""
        ticket = self.message.ticket
        make = make or self.message.needs_gate or ticket.after is not None
        if not (look or make or ticket.must_claim):
            return Start.RUN
        start: Start | None = None

        def claim() -> None:
            nonlocal start
            found = self._hold.at_start(make)
            start, self._hold.is_unsure = self._check_key() if self.claim else found, False

        if not self.message.is_brokered:
            faults.twice(claim)
        elif self._joins_the_spool():
            return Start.DROP
        else:
            self._hold.is_unsure = True
            with faults.contained(f"{self.message} could not be claimed"):
                faults.twice(claim)
        if self.claim:
            self._job.id, self._job.attempt = str(self.claim.id), self.claim.attempts
        return start or self._start_unclaimed()

    def pack(self) -> str:
        """Return encrypted text, from which `unpack` makes this delivery in another process."""
        return spool.pack(self._hold, None)

    @classmethod
    def unpack(cls, text: str) -> "Delivery":
        hold, *_ = spool.unpack(text)
        return cls(hold.message, hold)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Return what to call the task with. It raises if the task must not be called."""
        if self._hold.refusal:
            raise self._hold.refusal
        return self._hold.arguments_for(self.claim)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Where `effect` and `current_job` work. They raise `ClaimLost` if the job is another's."""
        self._job.checkpoint = encoding.load((self.claim and self.claim.checkpoint) or "")
        with context.running_as(self._job):
            yield

    def call(self, function: Callable[..., Any]) -> Any:
        args, kwargs = self.arguments()
        returned = []

        def handler() -> Any:
            with self._journal:
                returned.append(function(*args, **kwargs))
            if not (claim := self.claim):
                return None
            self._key_use, seconds = self._journal.key_use(), self._hold.seconds
            return Outcome(
                claim.id, claim.token, Ending.SUCCEED, seconds=seconds, key_use=self._key_use
            )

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
        if self.claim or self._hold.is_unsure:
            self._end(Report(Ending.SUCCEED, self._hold.seconds, key_use=self._key_use))

    def fail(
        self, error: BaseException, retry_in: float | None = None, known: JobError | None = None
    ) -> None:
        """`retry_in` is when a broker will deliver it again. `known` overrules its category."""
        if isinstance(error, ClaimLost):
            self.is_kept = True
            return self._hold.release()
        if not self.message.is_brokered:
            return self._end(self._report_of(error, known, retry_in))
        with faults.contained(f"{self.message} could not be recorded"):
            return self._end(self._report_of(error, known, retry_in))
        return self._hold.release()

    def hand_back(self) -> None:
        """Its process is being stopped. If it has a row, that is queued again, uncharged."""
        if self.claim:
            self._end(Report(Ending.HAND_BACK, self._hold.seconds))

    def lose(self, error: JobError, may_return: bool) -> None:
        """Its process is gone. `error` is a `Timeout` or a `WorkerLost`."""
        failure = describe(self._definition.name, error, error, Redactor())
        self._hold.is_unsure, retry_in = True, 0.0 if may_return else None
        self._end(Report(Ending.RETRY, failure=failure, retry_in=retry_in, is_lost=True))

    def let_go(self) -> None:
        """With no outcome. Its lease runs out, and a reaper takes it as lost."""
        self._hold.release()

    def abandon(self, reason: str, started: bool = False) -> None:
        """Its source has dropped it on purpose. A job is cancelled, and a replay reopens."""
        self._hold.is_unsure = True
        self._end(Report(Ending.CANCEL, reason=reason, is_lost=started))

    def _check_key(self) -> Start:
        """Compare a claimed message with its key's earlier use. A conflict fails in `call`."""
        assert self.claim
        try:
            self._journal.check_key()
        except KeyConflict as conflict:
            self._hold.refusal = conflict
            return Start.RUN
        if original := self.claim.duplicate_of:
            self._hold.is_duplicate = True
            self._end(Report(Ending.DUPLICATE, reason=gate.DUPLICATE, original=original))
        return Start.DROP if original else Start.RUN

    def _joins_the_spool(self) -> bool:
        """Put a new ordered message behind those that still wait there after an outage."""
        message = self.message
        if self._definition.policy.ordering_key and message.ticket.after is None:
            with faults.contained(f"{message} could not be put behind those that wait"):
                return spool.is_in_use(message) and spool.put(self._hold, Report(Ending.DEFER))
        return False

    def _start_unclaimed(self) -> Start:
        """Decide about a message whose row could not be reached. One with keys has to wait."""
        if self.message.ticket.must_claim:
            return Start.BUSY
        if self.message.needs_gate:
            if spool.record(self._hold, Report(Ending.DEFER), None, self.is_stopping):
                return Start.DROP
            problem = "It was not run, because its keys and limits could not be checked."
            self._hold.refusal = Transient(problem, reason="cannot_check_keys")
        return Start.RUN

    def _report_of(
        self, error: BaseException, known: JobError | None, retry_in: float | None
    ) -> Report:
        known, seconds = known or classify(error, self._definition.policy), self._hold.seconds
        if isinstance(known, Skip):
            return Report(Ending.SKIP, seconds, short_reason(known.reason, self._redactor()))
        failure = describe(self._definition.name, error, known, self._redactor())
        return Report(Ending.RETRY, seconds, failure=failure, retry_in=retry_in)

    def _end(self, report: Report) -> None:
        if self._is_committed:
            report = Report(Ending.SUCCEED, report.seconds, is_recorded=True)

        def record() -> None:
            self.is_kept = spool.record(self._hold, report, self.successor, self.is_stopping)

        def record_and_close() -> None:
            record()
            connections.close_all()

        if not self.message.is_brokered:
            try:
                faults.twice(partial(self._hold.record, report))
            finally:
                self._hold.release()
        elif db.in_transaction():  # The task left it open, and a rollback would erase the report.
            (thread := threading.Thread(target=record_and_close)).start()
            thread.join(_THREAD_SECONDS)
        else:
            record()

    def _held(self) -> Claim:
        if not self.claim and db.in_transaction():
            raise RuntimeError(
                "An effect or a checkpoint cannot be recorded inside a transaction, where a "
                "rollback would erase it."
            )
        with self._holding:
            claim = self._hold.late(self._hold.seconds)
        if claim is None:
            raise ClaimLost(f"{self.message} belongs to another delivery.")
        self._job.id = str(claim.id)
        return claim

    def _store_checkpoint(self, text: str) -> None:
        jobs.update_held(self._held(), checkpoint=self._journal.protect(text))

    def _is_final(self, error: BaseException) -> bool:
        if self._is_committed or isinstance(error, ClaimLost):
            return False
        outcome = self._report_of(error, None, None).outcome(self._held(), self.message)
        return bool(outcome and outcome.failure and outcome.ending in (Ending.DIE, Ending.SKIP))

    def _stored(self) -> Arguments:
        if self.claim:
            return Arguments.load_what_can_be(self.claim.payload or "", self.claim.secrets or "")
        return self._hold.arguments

    def _redactor(self) -> Redactor:
        versions = self._stored(), self._hold.arguments
        return Redactor.joined(
            [*map(self._definition.redactor, versions), Redactor(self._journal.secrets)]
        )

    def _commit(self, outcome: Outcome) -> None:
        self._is_committed = True
