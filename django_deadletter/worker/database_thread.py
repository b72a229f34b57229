"""The thread that does the supervisor's database work, so that a slow database stops no timer."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence, Set
from queue import SimpleQueue
from typing import Any, NamedTuple

from ..core.records import Claim, Ending, Outcome, SlotState
from ..core.timings import timings
from ..execution.logs import brief, log_outcome, logger
from ..services.replay import driver
from ..store import claims, db, gate, leases, schema, waiting, writable
from ..store.connections import cut, discard, limits
from ..store.picking.picker import Picker
from ..store.wakeups import Listener
from .options import Options
from .prefetch import ClaimRequest
from .writing import EndedAttempt, OutcomeWriter, hand_back

# A job's id and the token of its claim.
ClaimId = tuple[int, int]
_REFUSALS = frozenset(db.Refusal)


class Heartbeat(NamedTuple):
    # Every job that the supervisor still has in flight.
    in_flight: Set[ClaimId]
    slots: list[SlotState]


class DatabaseRequest(NamedTuple):
    """What the supervisor asks for. The database thread does it in the order of the fields."""

    heartbeat: Heartbeat | None = None
    ended: Sequence[EndedAttempt] = ()
    # Find out whether a suspect is next in line.
    peek: bool = False
    claim: ClaimRequest | None = None
    # For a burst: if nothing was claimed, find out whether anything could still run.
    check_for_work: bool = False
    # End the worker's lease.
    sign_off: bool = False


class RevokedJobs(NamedTuple):
    """The jobs in flight that a heartbeat found must stop."""

    # These no longer belong to this worker.
    gone: Set[ClaimId]
    # A person has cancelled these, each with a reason.
    cancelled: Mapping[ClaimId, str]


class ClaimedJobs(NamedTuple):
    # The jobs that the gate let through.
    admitted: Sequence[Claim] = ()
    # This also counts those that the gate blocked or skipped.
    total: int = 0
    # How many fair keys they have, and how many of them have none.
    fair_keys: int = 0
    other_jobs: int = 0


class Notifications(NamedTuple):
    # This becomes readable at the next notification. It is None where LISTEN cannot be used.
    fd: int | None = None
    heard: bool = False
    # One came that no claim has followed.
    missed: bool = False


class DatabaseReply(NamedTuple):
    """What came of a request. After a failure it still has the parts that were done."""

    request: DatabaseRequest
    failed: bool = False
    # The database can be reached, but it is full or read-only.
    is_refused: bool = False
    # When the lease was renewed, on the monotonic clock.
    renewed_at: float | None = None
    revoked: RevokedJobs | None = None
    # How many outcomes still wait to be written.
    unrecorded: int = 0
    # The most `shared_losses` among the jobs that are next in line, if the thread peeked.
    suspicion: int | None = None
    claimed: ClaimedJobs = ClaimedJobs()
    out_of_work: bool = False
    notifications: Notifications = Notifications()


class DatabaseThread:
    """The supervisor's end of the thread. One request is under way at a time."""

    def __init__(self, options: Options, on_reply: Callable[[], None]) -> None:
        self._handler = RequestHandler(options)
        self._on_reply = on_reply
        self._requests: SimpleQueue[DatabaseRequest | None] = SimpleQueue()
        self._replies: SimpleQueue[DatabaseReply] = SimpleQueue()
        # The driver's connection as `cut_if_silent` last saw it, and since when.
        self._driver: Any = None
        self._driver_since = 0.0

    def start(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def stop(self) -> None:
        self._requests.put(None)

    def send(self, request: DatabaseRequest) -> None:
        self._requests.put(request)

    def take_reply(self) -> DatabaseReply | None:
        return None if self._replies.empty() else self._replies.get()

    def cut_if_silent(self, asked_at: float, now: float) -> None:
        """Make the current request fail if its connection has gone quiet without closing."""
        connection = self._handler.connection
        current = connection and connection.connection
        if current is not self._driver:
            # The time starts again, because each host that is down uses up a connect time-out.
            self._driver, self._driver_since = current, now
        elif current and now > max(asked_at, self._driver_since) + timings().connection_timeout:
            cut(connection)

    def _serve(self) -> None:
        while request := self._requests.get():
            self._replies.put(self._handler.handle(request))
            self._on_reply()


class RequestHandler:
    """Carries out the supervisor's requests on the calling thread's connection."""

    def __init__(self, options: Options) -> None:
        self.connection: Any = None
        self._options = options
        self._worker, self._queues = options.name, options.queues
        self._listener: Listener | None = None
        self._writer = OutcomeWriter()
        self._picker = Picker(for_worker=True)
        self._is_cut_off = False
        self._has_started = False
        # Why writes are refused, if this outage is of that kind.
        self._refusal: db.Refusal | None = None
        # Whether a job or this thread has met a refusal since writes were last shown to work.
        self._doubts_writes = False
        # Whether only a claim can show that the outage is over.
        self._has_refused_claim = False

    def handle(self, request: DatabaseRequest) -> DatabaseReply:
        self.connection = db.connection()
        self._writer.add(request.ended)
        self._note_jobs_refusals(request.ended)
        renewed_at = revoked = suspicion = refusal = None
        claimed, notifications, out_of_work = ClaimedJobs(), Notifications(), False
        # Maintenance starts after the first reply, and even a burst with no jobs must let it run.
        may_run_out = request.check_for_work and self._has_started
        try:
            self._writer.share(in_background=self._may_write_in_background(request))
            listener = self._connect()
            if request.heartbeat:
                renewed_at = self._renew_lease(request.heartbeat)
                revoked = self._compare_claims(request.heartbeat.in_flight)
            if request.claim and not self._doubts_writes:
                in_turn = self._writer.pass_turns(self._worker, self._queues, request.claim)
                claimed = ClaimedJobs(in_turn, len(in_turn))
            self._writer.write_pending()
            if self._doubts_writes and not request.sign_off:
                self._check_writes()

            heard_before_claim = listener.take()
            # Turns are passed on only while nothing is queued, so no claim follows them.
            suspicion, claim = (0, None) if claimed.total else self._peek(request)
            if claim:
                claimed = self._claim(claim)
            if not self._doubts_writes and (request.claim or not self._has_refused_claim):
                self._note_ready()
            if may_run_out and not claimed.total:
                out_of_work = not self._has_work()
            # A sign-off that fails is tried again, for as long as the grace period allows.
            failed = request.sign_off and self._writer.unrecorded > 0
            if request.sign_off and not failed:
                leases.end(self._worker)
            missed = listener.take() or (heard_before_claim and not request.claim)
            notifications = Notifications(listener.fileno(), heard_before_claim or missed, missed)
        except Exception as error:
            failed = True
            refusal = error.refusal if isinstance(error, writable.Refused) else db.refusal_in(error)
            self._note_cut_off(error, refusal)
            self._has_refused_claim |= bool(refusal and request.claim)
        self.connection.queries_log.clear()
        if request.sign_off and not failed:
            discard(self.connection)
        return DatabaseReply(
            request,
            failed=failed,
            is_refused=refusal is not None,
            renewed_at=renewed_at,
            revoked=revoked,
            unrecorded=self._writer.unrecorded,
            suspicion=suspicion,
            claimed=claimed,
            out_of_work=out_of_work,
            notifications=notifications,
        )

    def _may_write_in_background(self, request: DatabaseRequest) -> bool:
        """Return whether outcomes may be written while this request claims, as in a flood."""
        claims_ahead = request.claim is not None and request.claim.losses == claims.UNSUSPECTED
        # These two read this worker's jobs, so every outcome has to be written first.
        reads_own_jobs = request.heartbeat or request.check_for_work
        return claims_ahead and not reads_own_jobs and not self._is_cut_off

    def _connect(self) -> Listener:
        if not self._has_started:
            schema.require_migrations()
        if self._listener is None:
            db.keep_session(lock_timeout=timings().lock_timeout)
            self._listener = Listener()
        return self._listener

    def _note_ready(self) -> None:
        if self._is_cut_off:
            logger.info("The database is ready.")
        if not self._has_started:
            limit = limits.lowest_limit(self.connection)
            if warning := self._options.budget.warning(self._options.threads, limit):
                logger.warning("%s", warning)
        self._is_cut_off, self._has_started = False, True
        self._refusal, self._has_refused_claim = None, False

    def _note_jobs_refusals(self, ended: Sequence[EndedAttempt]) -> None:
        """Claim nothing more until writes are checked, if a job was handed back for a refusal."""
        if any(each.ending is Ending.HAND_BACK and each.reason in _REFUSALS for _, each in ended):
            self._doubts_writes = True
            # A new connection leads to where the children's do.
            self._disconnect()

    def _check_writes(self) -> None:
        if refusal := writable.refusal():
            raise writable.Refused(refusal)
        self._doubts_writes = False

    def _disconnect(self) -> None:
        self._listener = None
        discard(self.connection)

    def _note_cut_off(self, error: Exception, refusal: db.Refusal | None) -> None:
        self._disconnect()
        if refusal:
            if refusal is not self._refusal:
                logger.warning("Waiting for the database. %s", refusal.explanation)
            self._refusal, self._doubts_writes = refusal, True
        elif not self._is_cut_off:
            hint = "" if self._has_started or db.is_outage(error) else " Has `migrate` been run?"
            logger.warning("Waiting for the database (%s).%s", brief(error), hint)
        self._is_cut_off = True

    def _renew_lease(self, heartbeat: Heartbeat) -> float:
        began = time.monotonic()
        after_outage = self._is_cut_off and not self._has_started
        leases.renew(self._worker, self._queues, heartbeat.slots, after_outage)
        return began

    def _compare_claims(self, in_flight: Set[ClaimId]) -> RevokedJobs:
        """Compare the jobs in flight with those stored as this worker's, and hand back strays."""
        self._writer.retry_refused()
        stored = {(claim.id, claim.token): claim for claim in claims.held_by(self._worker)}
        missing = set(in_flight - stored.keys())
        # An atomic job that has committed may still be running its on_commit hooks.
        gone = missing - claims.succeeded(missing)
        cancelled = {key: claim.cancel for key, claim in stored.items() if claim.cancel}
        # A claim can commit while its answer is lost with the connection.
        known = in_flight | {(claim.id, claim.token) for claim, _ in self._writer.pending}
        self._writer.add([hand_back(claim) for key, claim in stored.items() if key not in known])
        return RevokedJobs(gone, cancelled)

    def _peek(self, request: DatabaseRequest) -> tuple[int | None, ClaimRequest | None]:
        """Peek if asked to. Return the suspicion found, and the claim unless nothing is queued."""
        # A peek reads each queue from its start, which is what the bookmarks avoid.
        is_cheaper = not self._picker.bookmarks.are_in_use
        if not request.peek and not (request.claim and request.claim.peek_first and is_cheaper):
            return None, request.claim
        losses = claims.peek(self._queues)
        return (0, None) if losses is None else (losses, request.claim)

    def _claim(self, request: ClaimRequest) -> ClaimedJobs:
        admitted, duplicates, total = claims.take(
            self._worker, self._queues, request.limit, request.losses, self._picker
        )
        for claim in duplicates:
            log_outcome(claim, Outcome(claim.id, claim.token, Ending.SKIP, reason=gate.DUPLICATE))
        return ClaimedJobs(admitted, total, self._picker.fair_keys, self._picker.other_jobs)

    def _has_work(self) -> bool:
        # The checks follow a job's path, so a job that moves on meanwhile is found by a later one.
        return (
            driver.has_work(self._queues)
            or leases.any_unproven(self._worker, self._queues)
            or claims.any_due(self._queues)
            or waiting.seconds_to_next() <= 0
            or waiting.check_parents() > 0
            or gate.any_due()
            or claims.peek(self._queues) is not None
        )
