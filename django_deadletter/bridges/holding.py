"""A delivery's hold on its job: finding or making the row, claiming it, and keeping the lease."""

import math
import threading
import time
from contextlib import suppress
from enum import Enum, auto

from django.db import Error, connections

from ..arguments import Arguments
from ..conf import config
from ..envelopes import likeness
from ..execution import cancelling
from ..models import Job
from ..records import Claim, Outcome
from ..store import db, deliveries, gate, jobs, outcomes
from ..store.deliveries import Row
from ..text import storable
from ..worker import reaper
from ..worker.connections import discard
from ..worker.logs import log_outcome
from ..worker.options import new_name
from .message import Message

State = Job.State
# A retry with no delay can arrive before the attempt that asked for it has been recorded.
_HANDOVER_SECONDS = 2.0


class Start(Enum):
    RUN = auto()
    # Its row has the job from here: it has ended, or waits to be sent or run. Acknowledge it.
    DROP = auto()
    # Another delivery is running it, or its row cannot be reached. It is safe to acknowledge it.
    BUSY = auto()


class Hold:
    def __init__(self, message: Message) -> None:
        self.message = message
        # Now, because the task may change what it is given.
        names = message.definition.positional_names
        self.arguments, self._opaque = likeness(message.args, message.kwargs, names)
        self.claim: Claim | None = None
        self.is_replay = False
        self._released = threading.Event()

    def find(self) -> Row | None:
        return deliveries.find(self.message.source, self.message.origin)

    def at_start(self, make: bool) -> Start:
        """Claim its row through the gate. Without `make`, a message that has none gets none."""
        ticket, row = self.message.ticket, self.find()
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while self._is_early(row) and time.monotonic() < deadline:
            time.sleep(0.02)
            row = self.find()
        if row is None and (ticket.must_claim or not make):
            return Start.DROP if ticket.must_claim else Start.RUN
        if row and row.state == State.RUNNING and not reaper.reap_if_lost(row.worker):
            return Start.BUSY
        with db.transaction():
            if claim := self._take(ago=0.0, of_any_row=True):
                if claim.cancel:
                    outcomes.record([cancelling.ending_for(claim, started=False)])
                if claim.cancel or not gate.admit([claim])[0]:
                    deliveries.end_lease(claim.worker)
                    claim = None
        return Start.RUN if self._keep(claim) else Start.DROP

    def late(self, ago: float, of_any_row: bool = False, from_lost: bool = False) -> Claim | None:
        """
        For an attempt that began with no row, and so is past the gate.

        A row that has appeared since is another delivery's, unless `of_any_row`. `from_lost` also
        takes over the claim of a process that has died.
        """
        if self.claim is None:
            if db.in_transaction():
                raise RuntimeError(
                    "An effect or a checkpoint cannot be recorded inside a transaction, where a "
                    "rollback would erase it."
                )
            with db.transaction():
                claim = self._take(ago, of_any_row, from_lost)
            self._keep(claim)
        return self.claim

    def record(self, outcome: Outcome) -> None:
        assert self.claim
        with db.transaction():
            recorded = outcome.is_recorded or bool(outcomes.record([outcome]))
            deliveries.end_lease(self.claim.worker)
        log_outcome(self.claim, outcome, recorded)

    def release(self) -> None:
        self._released.set()

    def _is_early(self, row: Row | None) -> bool:
        ticket = self.message.ticket
        if ticket.after is None or ticket.is_sent:
            return False
        return row is None or (row.state == State.RUNNING and row.attempts == ticket.after)

    def _take(self, ago: float, of_any_row: bool, from_lost: bool = False) -> Claim | None:
        message, worker, after = self.message, new_name(), self.message.ticket.after
        row = deliveries.find(message.source, message.origin, lock=True)
        if row is None and not message.ticket.must_claim:
            row = self._add(worker, ago)
        if row is None or not (row.worker == worker or (of_any_row and message.is_brokered)):
            return None
        self.is_replay = row.replays > 0
        # Only the outbox's message starts a replay, and its retries come after a failure.
        is_of_the_replay = message.ticket.is_sent or (after is not None and row.budget)
        if self.is_replay and not is_of_the_replay and not from_lost:
            return None  # A redelivery or a retry from before, which would undo its edits.
        if from_lost and row.state == State.RUNNING:
            is_its_own = after is None or row.attempts <= after + 1
            return deliveries.take_over(row) if is_its_own else None
        if row.state not in (State.QUEUED, State.SCHEDULED):
            return None
        if after is not None and row.attempts > after:
            return None
        claim = deliveries.claim(row, message.source, worker, ago)
        jobs.load_large_parts(claim)
        if row.worker != worker and not message.ticket.is_sent:
            self.follow(claim)
        return claim

    def _add(self, worker: str, ago: float) -> Row:
        message = self.message
        job, envelope = message.as_job(self.arguments, self._opaque)
        return deliveries.add(
            job,
            message.source,
            message.origin,
            worker,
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
        """A retry may have other arguments, such as the items that are left. Those are replayed."""
        stored = Arguments.load_what_can_be(claim.payload or "", claim.secrets or "")
        if stored.by_name() != self.arguments.by_name():
            job, envelope = self.message.as_job(self.arguments, self._opaque)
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
        """A job that is over within a third of a lease never opens this thread's connection."""
        pause = usual = config().LEASE / 3
        # Nothing can stop a consumer's handler, but its job can go on without it.
        timeout = math.inf if self.message.is_brokered else self.message.definition.policy.timeout
        deadline = time.monotonic() + timeout
        while not self._released.wait(pause) and time.monotonic() < deadline:
            try:
                deliveries.renew(worker)
                pause = usual
            except Error:
                discard(db.connection())
                pause = usual / 20  # To be back before a reaper is.
        with suppress(Error):
            connections.close_all()
