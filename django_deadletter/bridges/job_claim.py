"""A delivery's hold on its job: finding or making the row, claiming it, and keeping the lease."""

import math
import threading
import time
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import Any

from django.db import Error, connections
from msgspec.structs import asdict

from ..core.processes import new_worker_name
from ..core.records import Claim, Ending
from ..core.text import storable
from ..core.timings import timings
from ..errors import ClaimLost, InvalidInput, JobError
from ..execution import cancelling, endings
from ..execution.endings import AttemptReport
from ..execution.logs import log_outcome
from ..maintenance import reaper
from ..models import Job
from ..payloads.arguments import Arguments
from ..payloads.envelopes import Envelope, likeness
from ..store import db, gate, jobs, outcomes
from ..store.brokered import deliveries
from ..store.brokered.deliveries import Row
from ..store.connections import discard
from ..store.jobs import NewJob
from . import faults
from .message import Message, Unreadable

State = Job.State
# A retry with no delay can arrive before the attempt that asked for it has been recorded.
_HANDOVER_SECONDS = 2.0
# How long a lease is renewed after an outage, while its job's report is still in the spool.
_BEATS_AFTER_OUTAGE = 6


class Start(Enum):
    """What a source should do with a message that has arrived."""

    RUN = auto()
    # Its row or the spool has the job from here: it has ended, or it waits. Acknowledge it.
    DROP = auto()
    # Another delivery is running it, or its row cannot be reached. It is safe to acknowledge it.
    BUSY = auto()


class JobClaim:
    """The job's row and lease for one message, both made only when they are needed."""

    def __init__(self, message: Message, ago: float = 0.0) -> None:
        self.message = message
        # The arguments are copied now, because the task may change what it is given.
        definition = message.definition
        self.arguments, self._opaque = likeness(
            message.args, message.kwargs, definition.positional_names
        )
        self.claim: Claim | None = None
        self.is_replay = False
        # Whether the gate has just skipped it, because a job with its key has succeeded.
        self.is_duplicate = False
        # Whether it may have a row that it has not claimed.
        self.is_unsure = False
        # Why its task must not be called: it would run without its policy's protection.
        self.refusal: Exception | None = None
        if isinstance(definition, Unreadable):
            self.refusal = definition.refusal()
        self._began = time.monotonic() - ago
        self._released = threading.Event()
        self._beats_left = math.inf

    @cached_property
    def worker(self) -> str:
        """The name of the lease. The job's row keeps it, so a report is never written twice."""
        return new_worker_name()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def as_job(self) -> tuple[NewJob, str | None]:
        return self.message.as_job(self.arguments, self._opaque)

    def find(self) -> Row | None:
        return deliveries.find(self.message.source, self.message.origin)

    def claim_at_start(self, make: bool) -> Start:
        """Claim its row through the gate. Without `make`, a message that has none gets none."""
        ticket, row = self.message.ticket, self.find()
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while self._is_early(row) and time.monotonic() < deadline:
            time.sleep(0.02)
            row = self.find()
        self._began = time.monotonic()
        if row is None and (ticket.must_claim or not make):
            return Start.DROP if ticket.must_claim else Start.RUN
        if row and row.state == State.RUNNING and not reaper.reap_if_lost(row.worker):
            return Start.BUSY
        with db.transaction():
            if claim := self._take(ago=0.0, of_any_row=True):
                admitted: list[Claim] = []
                if claim.cancel:
                    outcomes.record([cancelling.before_start(claim)])
                else:
                    self._add_missing_keys(claim)
                    admitted, duplicates = gate.admit([claim])
                    self.is_duplicate = bool(duplicates)
                if not admitted:
                    deliveries.end_lease(claim.worker)
                    claim = None
        return Start.RUN if self._keep(claim) else Start.DROP

    def late(self, ago: float, from_lost: bool = False) -> Claim | None:
        """
        Claim the row of an attempt that began with none, and so is past the gate.

        A row that has appeared since is another delivery's, unless `is_unsure`. `from_lost` also
        takes over the claim of a process that has died.
        """
        if self.claim is None:
            with db.transaction():
                claim = self._take(ago, self.is_unsure, from_lost)
            self._keep(claim)
        return self.claim

    def arguments_for(self, claim: Claim | None) -> tuple[list[Any], dict[str, Any]]:
        """Return the message's arguments, with a person's edits and the task's `upgrade`."""
        args, kwargs = list(self.message.args), dict(self.message.kwargs)
        if not claim or not self.message.ticket.is_sent:
            return args, kwargs
        sealed = Job.objects.values_list("envelope", flat=True).get(pk=claim.id)
        envelope = Envelope.load(sealed or "")
        given = Arguments(args, kwargs, envelope.names).by_name()
        stored = Arguments.load(claim.payload or "", claim.secrets or "")
        stored = self.message.definition.upgraded(stored, claim.version)
        exact = {name: given[name] for name in envelope.opaque if name in stored.by_name()}
        stored = stored.with_values(exact)
        return stored.args, stored.kwargs

    def record(self, report: AttemptReport, successor: Message | None = None) -> None:
        """Write a report. `successor` is the retry that its source has published."""
        if report.ending is Ending.DEFER:
            with db.transaction():
                if self.find() is None:  # A queued row is all that the outbox needs.
                    self._add(ago=0.0)
            return
        if report.ending is Ending.CANCEL and not self.find():
            return
        claim = self.late(self.seconds, report.is_lost)
        if not claim:
            return
        outcome = endings.decide(report, claim, self.message.definition)
        if claim.limit_digest:
            outcome.limits = self.message.definition.policy.limits
        if successor and outcome.ending is Ending.RETRY:
            with suppress(ClaimLost), faults.contained(f"{self.message} keeps its arguments"):
                JobClaim(successor).follow(claim)
        with db.transaction():
            recorded = outcome.is_recorded or bool(outcomes.record([outcome]))
            deliveries.end_lease(claim.worker)
        log_outcome(claim, outcome, recorded)

    def release(self) -> None:
        self._released.set()

    def release_after_outage(self) -> None:
        """Keep the lease for a while, so that no reaper comes before the spooled report."""
        self._beats_left = _BEATS_AFTER_OUTAGE

    def _add_missing_keys(self, claim: Claim) -> None:
        """
        Make the keys that its row lacks, because its task or a key failed when it was stored.

        A job that has effects stays as it is: under a new key it would not find them.
        """
        message = self.message
        if claim.key_scope or claim.has_effects or not (message.is_brokered and message.needs_gate):
            return
        try:
            with db.transaction():  # A key's function may run a query that fails.
                keys = asdict(message.keys_of(*self.arguments_for(claim), claim.secrets or ""))
        except JobError as error:
            self.refusal = error
        except Exception as error:
            problem = f"It was not run, because its keys cannot be made: {error!r}"
            self.refusal = InvalidInput(problem, reason="cannot_make_key")
            self.refusal.__cause__ = error
        else:
            if columns := {name: value for name, value in keys.items() if value}:
                jobs.update_held(claim, **columns)
            for name in columns.keys() & claim.__struct_fields__:
                setattr(claim, name, columns[name])

    def _is_early(self, row: Row | None) -> bool:
        ticket = self.message.ticket
        if ticket.after is None or ticket.is_sent:
            return False
        return row is None or (row.state == State.RUNNING and row.attempts == ticket.after)

    def _take(self, ago: float, of_any_row: bool, from_lost: bool = False) -> Claim | None:
        """Lock or make the message's row, and claim it if this delivery is the one to run it."""
        message, worker, after = self.message, self.worker, self.message.ticket.after
        row = deliveries.find(message.source, message.origin, lock=True)
        if row and row.worker == worker:  # This delivery has claimed it before.
            return self._take_over(row) if row.state == State.RUNNING else None
        if row is None and not message.ticket.must_claim:
            row = self._add(ago)
        if row is None or not (row.worker == worker or (of_any_row and message.is_brokered)):
            return None
        self.is_replay = row.replays > 0
        # Only the outbox's message starts a replay, and its retries come after a failure.
        is_of_the_replay = message.ticket.is_sent or (after is not None and row.budget)
        if self.is_replay and not is_of_the_replay and not from_lost:
            return None  # A redelivery or a retry from before, which would undo its edits.
        if from_lost and row.state == State.RUNNING:
            is_its_own = after is None or row.attempts <= after + 1
            return self._take_over(row) if is_its_own else None
        if row.state not in (State.QUEUED, State.SCHEDULED):
            return None
        if after is not None and row.attempts > after:
            return None
        claim = deliveries.claim(row, message.source, worker, ago)
        jobs.load_large_parts(claim)
        if row.worker != worker and not message.ticket.is_sent:
            self.follow(claim)
        return claim

    def _take_over(self, row: Row) -> Claim:
        claim = deliveries.take_over(row)
        jobs.load_large_parts(claim)
        # Its row does not say whether it met an effect that another job with its key began.
        claim.has_effects = claim.has_effects or bool(claim.key_digest)
        return claim

    def _add(self, ago: float) -> Row:
        message = self.message
        job, envelope = self.as_job()
        return deliveries.add(
            job,
            message.source,
            message.origin,
            self.worker,
            ago,
            task=storable(message.definition.name, 1000),
            version=message.version,
            backend=message.backend or message.source,
            queue=storable(message.queue, 1000),
            priority=message.priority,
            is_brokered=message.is_brokered,
            envelope=envelope,
        )

    def follow(self, claim: Claim) -> None:
        """Store a retry's arguments, such as the items that are left, so a replay uses those."""
        stored = Arguments.load_what_can_be(claim.payload or "", claim.secrets or "")
        if stored.by_name() != self.arguments.by_name():
            job, envelope = self.as_job()
            jobs.update_held(
                claim,
                payload=job.payload,
                secrets=job.secrets,
                envelope=envelope,
                version=self.message.definition.policy.version,
            )
            claim.payload, claim.secrets = job.payload, job.secrets

    def _keep(self, claim: Claim | None) -> Claim | None:
        if claim:
            self.claim = claim
            threading.Thread(target=self._beat, args=[claim.worker], daemon=True).start()
        return claim

    def _beat(self, worker: str) -> None:
        """Renew the lease until it is released. A quick job ends before the first renewal."""
        pause = usual = timings().bridge_heartbeat
        # Nothing can stop a consumer's handler, but its job can go on without it.
        timeout = math.inf if self.message.is_brokered else self.message.definition.policy.timeout
        deadline = time.monotonic() + timeout
        while not self._released.wait(pause) and time.monotonic() < deadline and self._beats_left:
            try:
                deliveries.renew(worker)
                pause, self._beats_left = usual, self._beats_left - 1
            except Error:
                discard(db.connection())
                pause = usual / 20  # To be back before a reaper is.
        with suppress(Error):
            connections.close_all()
