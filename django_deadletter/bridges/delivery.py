"""
One message in the hands of another system's process, from its arrival to its outcome.

    delivery = Delivery(Message(...))
    if delivery.begin() is Start.RUN:
        try:
            result = delivery.run(function)
        except Exception as error:
            delivery.fail(error, retry_in=...)
            raise
        delivery.succeed()

A process that sees the running one die makes a `Delivery` of the same message, and calls `lose`
or `abandon`.

A message that succeeds at once costs no query. Its row is made by `begin` if its policy needs the
gate, or else at its first effect or checkpoint, or when it fails.

A brokered message (one with a `seal`) is retried by its source, and sent again by the outbox. No
fault of ours is raised from `begin`, `succeed`, `fail`, `lose` or `abandon`: what the database
cannot take goes to the `spool`. `run` raises in place of a task that would run unprotected. When
its worker boots, the bridge calls `maintenance.outbox.send()` and `spool.watch()`.

Any other message is parked for our own worker, under its task's policy. Here every fault is
raised, so that the consumer does not commit its offset.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections
from django.utils import timezone
from msgspec.structs import replace

from ..client.context import CurrentJob
from ..core.records import Claim, Ending
from ..errors import ClaimLost, JobError, KeyConflict, Transient
from ..execution.endings import AttemptReport, cancellation
from ..execution.failures import describe
from ..execution.job_log import Ring
from ..execution.journal import Journal
from ..execution.pipeline import HandlerCall, Pipeline
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor
from ..policy.sources import Ticket
from ..store import db
from . import faults, spool
from .job_claim import JobClaim, Start
from .message import Message

__all__ = ["Delivery", "Message", "Start"]

# How long a report's own thread is waited for. On SQLite the task's transaction may hold it up.
_THREAD_SECONDS = 1.0


class Delivery(Pipeline):
    """The attempt of one message. The source's process drives it, one stage at a time."""

    journal: Journal

    def __init__(self, message: Message, hold: JobClaim | None = None) -> None:
        self.message, self.definition = message, message.definition
        self.task = message.definition.name
        # Middleware expects what its `capture` gave, which a broker's message never met.
        self.uses_middleware = not message.is_brokered
        self.journal = Journal(self.held, self.definition)
        self.journal.is_bridged = True
        # Whether the database or the spool has the outcome.
        self.is_kept = False
        # Ends a wait for the database. Only a source that will deliver it again may set it.
        self.is_stopping: Callable[[], bool] = lambda: False
        # The retry that the source has published, which the outbox may have to stand in for.
        self.successor: Message | None = None
        # Empty memory for the log, if the source has some that outlives this process.
        self.shared_ring: Ring | None = None
        self._job_claim = hold or JobClaim(message)
        self._arrived_at = timezone.now()
        self._job: CurrentJob | None = None
        self._success: AttemptReport | None = None
        # The task's threads may each be the first to need the job's row.
        self._holding = threading.Lock()

    @property
    def claim(self) -> Claim | None:  # type: ignore[override]
        """The job's claim, or None while it has no row."""
        return self._job_claim.claim

    @property
    def seconds(self) -> float:
        return self._job_claim.seconds

    @property
    def is_duplicate(self) -> bool:
        return self._job_claim.is_duplicate

    def begin(self, *, look: bool = False, make: bool = False) -> Start:
        """
        Claim the message's job if it needs one, and return whether to run the message.

        `look` finds the row of an earlier delivery. `make` also makes a row, to count the attempt.
        """
        ticket = self.message.ticket
        make = make or self.message.needs_gate or ticket.after is not None
        make = make or self.definition.policy.keep_log
        if not (look or make or ticket.must_claim):
            return Start.RUN
        start: Start | None = None

        def claim() -> None:
            nonlocal start
            found = self._job_claim.claim_at_start(make)
            start, self._job_claim.is_unsure = self._start_claimed() if self.claim else found, False

        if not self.message.is_brokered:
            faults.twice(claim)
        elif self._joins_the_spool():
            return Start.DROP
        else:
            self._job_claim.is_unsure = True
            with faults.contained(f"{self.message} could not be claimed"):
                faults.twice(claim)
        return start or self._start_unclaimed()

    def pack(self) -> str:
        """Return encrypted text, from which `unpack` makes this delivery in another process."""
        return spool.pack(self._job_claim, None)

    @classmethod
    def unpack(cls, text: str) -> "Delivery":
        hold, *_ = spool.unpack(text)
        return cls(hold.message, hold)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Return what to call the task with. It raises if the task must not be called."""
        if self._job_claim.refusal:
            raise self._job_claim.refusal
        return self._job_claim.arguments_for(self.claim)

    def load(self) -> HandlerCall:
        args, kwargs = self.arguments()
        return HandlerCall(self._function, args, kwargs, self._arrived_at, self.message.metadata)

    def run(self, function: Callable[..., Any]) -> Any:
        """Call the source's function with the message's arguments, and return what it returns."""
        self._function = function
        self._success = self.call(self.load())
        return self.returned

    def next_ticket(self) -> Ticket:
        """Return the ticket for a retry that the source publishes as a new message."""
        ticket = self.message.ticket
        after = self.claim.attempts if self.claim else (ticket.after or 0) + 1
        return Ticket(ticket.origin, after, must_claim=self._job_claim.is_replay)

    def succeed(self) -> None:
        if self.claim or self._job_claim.is_unsure:
            report = self._success or AttemptReport(Ending.SUCCEED)
            # The source may have run more of the task's code since, such as its callbacks.
            self._end(replace(report, seconds=self.seconds, has_no_doubt=False))

    def fail(
        self, error: BaseException, retry_in: float | None = None, known: JobError | None = None
    ) -> None:
        """Record a failure. `retry_in` is when a broker will deliver the message again."""
        if isinstance(error, ClaimLost):
            self.is_kept = True
            return self._job_claim.release()

        def record() -> None:
            self._end(replace(self.report_error(error, known), retry_in=retry_in))

        if not self.message.is_brokered:
            return record()
        with faults.contained(f"{self.message} could not be recorded"):
            return record()
        return self._job_claim.release()

    def hand_back(self) -> None:
        """Queue the job again because its process is being stopped. The attempt does not count."""
        if self.claim:
            self._end(AttemptReport(Ending.HAND_BACK, self.seconds))

    def lose(self, error: JobError, may_return: bool, log: str = "") -> None:
        """Record that the message's process is gone, with a `Timeout` or a `WorkerLost`."""
        report = AttemptReport.of_loss(describe(self.task, error, error, Redactor()), 0.0)
        report.log = log
        self._job_claim.is_unsure = True
        self._end(report if may_return else replace(report, retry_in=None))

    def let_go(self) -> None:
        """Stop renewing the lease and record nothing, so that a reaper takes the job as lost."""
        self._job_claim.release()

    def abandon(self, reason: str, started: bool = False) -> None:
        """Cancel the job, because its source has dropped the message. A replay reopens."""
        self._job_claim.is_unsure = True
        self._end(cancellation(reason, has_started=started))

    def held(self) -> Claim:
        """Return the claim, and make the job's row if this is the first need of it."""
        if not self.claim and db.in_transaction():
            raise RuntimeError(
                "An effect or a checkpoint cannot be recorded inside a transaction, where a "
                "rollback would erase it."
            )
        with self._holding:
            claim = self._job_claim.late(self.seconds)
        if claim is None:
            raise ClaimLost(f"{self.message} belongs to another delivery.")
        if self._job:
            self._job.id = str(claim.id)
        return claim

    def new_ring(self) -> Ring:
        return self.shared_ring or Ring.private()

    def on_start(self, job: CurrentJob) -> None:
        self._job = job

    def stored_arguments(self) -> list[Arguments]:
        return [*super().stored_arguments(), self._job_claim.arguments]

    def _start_claimed(self) -> Start:
        """Drop a duplicate. A key conflict is raised later, by `run`, as the task's own error."""
        try:
            duplicate = self.check_key()
        except KeyConflict as conflict:
            self._job_claim.refusal = conflict
            return Start.RUN
        if duplicate:
            self._job_claim.is_duplicate = True
            self._end(duplicate)
        return Start.DROP if duplicate else Start.RUN

    def _joins_the_spool(self) -> bool:
        """Put a new ordered message behind those that still wait there after an outage."""
        message = self.message
        if self.definition.policy.ordering_key and message.ticket.after is None:
            with faults.contained(f"{message} could not be put behind those that wait"):
                report = AttemptReport(Ending.DEFER)
                return spool.is_in_use(message) and spool.put(self._job_claim, report)
        return False

    def _start_unclaimed(self) -> Start:
        """Decide about a message whose row could not be reached. One with keys has to wait."""
        if self.message.ticket.must_claim:
            return Start.BUSY
        if self.message.needs_gate:
            if spool.record(self._job_claim, AttemptReport(Ending.DEFER), None, self.is_stopping):
                return Start.DROP
            problem = "It was not run, because its keys and limits could not be checked."
            self._job_claim.refusal = Transient(problem, reason="cannot_check_keys")
        return Start.RUN

    def _end(self, report: AttemptReport) -> None:
        if self.committed:
            report = AttemptReport(Ending.SUCCEED, report.seconds, is_recorded=True)

        def record() -> None:
            self.is_kept = spool.record(self._job_claim, report, self.successor, self.is_stopping)

        def record_and_close() -> None:
            record()
            connections.close_all()

        if not self.message.is_brokered:
            try:
                faults.twice(partial(self._job_claim.record, report))
            finally:
                self._job_claim.release()
        elif db.in_transaction():  # The task left it open, and a rollback would erase the report.
            (thread := threading.Thread(target=record_and_close)).start()
            thread.join(_THREAD_SECONDS)
        else:
            record()
