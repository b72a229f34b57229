"""The supervisor's work in the database. It has its own thread, so that waiting stops nothing."""

import time
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ..core.conf import MIB
from ..core.records import Claim, Ending, Outcome, SlotState
from ..core.timings import timings
from ..execution.logs import brief, log_outcome, logger
from ..policy.recognise import recognise
from ..services.replay import driver
from ..store import claims, db, gate, leases
from ..store.connections import cut, discard
from ..store.wakeups import Listener
from .options import Options
from .prefetch import Order
from .writing import Ended, SecondWriter, write

# One by one, a flood's outcomes would hold up the heartbeat. Halving would wait for a locked row
# once for each half.
_AFTER_A_REFUSAL = 64


def hand_back(claim: Claim) -> Ended:
    return Ended(claim, Outcome(claim.id, claim.token, Ending.HAND_BACK))


@dataclass
class Exchange:
    """What the supervisor asks for, and then what came of it. One thread has it at a time."""

    ended: list[Ended]
    order: Order | None = None
    # With a heartbeat: the id and token of every job that the supervisor still runs.
    held: set[tuple[int, int]] | None = None
    slots: list[SlotState] = field(default_factory=list)
    peek: bool = False
    check_for_work: bool = False
    sign_off: bool = False

    renewed_at: float | None = None
    gone: set[tuple[int, int]] = field(default_factory=set)
    # The reason for each id and token that a person has cancelled.
    cancelled: dict[tuple[int, int], str] = field(default_factory=dict)
    suspicion: int | None = None
    admitted: list[Claim] = field(default_factory=list)
    claimed: int = 0
    out_of_work: bool = False
    # A notification came, and whether it came too late for this exchange's claim.
    heard: bool = False
    missed: bool = False
    listening_on: int | None = None
    unrecorded: int = 0
    failed: bool = False


class Ledger:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._connection: Any = None
        # The driver's connection as the supervisor's thread last saw it, and since when.
        self._watched: tuple[Any, float] = None, 0.0
        self._listener: Listener | None = None
        self._second_writer = SecondWriter()
        self._pending: list[Ended] = []
        # Outcomes that the database refused. They are tried again at each heartbeat.
        self._refused: list[Ended] = []
        self._cut_off = False
        self._started = False

    def carry_out(self, exchange: Exchange) -> None:
        for ended in exchange.ended:
            if ended.outcome.is_recorded:
                log_outcome(*ended)
            else:
                self._pending.append(ended)
        connection = self._connection = db.connection()
        try:
            self._share_the_writing(exchange)
            self._steps(exchange)
        except Exception as error:
            exchange.failed = True
            self._listener = None
            discard(connection)
            if not self._cut_off:
                hint = "" if self._started or db.is_outage(error) else " Has `migrate` been run?"
                logger.warning("Waiting for the database (%s).%s", brief(error), hint)
            self._cut_off = True
        connection.queries_log.clear()
        exchange.unrecorded = len(self._pending) + len(self._refused)
        if exchange.sign_off and not exchange.failed:
            discard(connection)

    def watch(self, asked_at: float, now: float) -> None:
        """From the supervisor's thread: cut a connection that has gone quiet without closing."""
        driver = self._connection and self._connection.connection
        if driver is not self._watched[0]:
            # Opening it has a time-out of its own, which each host that is down uses up.
            self._watched = driver, now
        elif driver and now > max(asked_at, self._watched[1]) + timings().connection_timeout:
            cut(self._connection)

    def _share_the_writing(self, exchange: Exchange) -> None:
        """In a flood of quick jobs, outcomes are recorded while the next jobs are claimed."""
        writer = self._second_writer
        is_ahead = exchange.order and exchange.order.losses == claims.UNSUSPECTED
        # A heartbeat and a burst's look for work read our jobs, so every outcome has to be in.
        reads_ours = exchange.held is not None or exchange.check_for_work
        if is_ahead and not reads_ours and not self._cut_off and writer.takes(self._pending):
            writer.begin(self._pending)
            # With one more in hand it never waits for a claim, nor a claim for it.
            self._pending = writer.finish(but=2)
        else:
            self._pending += writer.finish()

    def _steps(self, exchange: Exchange) -> None:
        name, queues = self._options.name, self._options.queues
        if not self._started:
            db.require_migrations()
        if (listener := self._listener) is None:
            db.keep_session(lock_timeout=timings().connection_timeout / 5)
            listener = self._listener = Listener()
        if exchange.held is not None:
            self._heartbeat(exchange, exchange.held)
        self._record()
        if self._cut_off:
            logger.info("The database is ready.")
        # Maintenance starts after the first answer, and even a burst with no jobs has it run.
        is_maintained = self._started
        self._cut_off, self._started = False, True

        order, heard_in_time = exchange.order, listener.take()
        if exchange.peek or (order and order.peek_first):
            queued = claims.peek(queues)
            exchange.suspicion = queued or 0
            order = None if queued is None else order
        if order:
            admitted, duplicates, count = claims.take(name, queues, order.limit, order.losses)
            exchange.admitted, exchange.claimed = admitted, count
            for claim in duplicates:
                skip = Outcome(claim.id, claim.token, Ending.SKIP, reason=gate.DUPLICATE)
                log_outcome(claim, skip)
        if exchange.check_for_work and is_maintained and not exchange.claimed:
            exchange.out_of_work = not self._has_work()
        if exchange.sign_off and self._refused:
            exchange.failed = True  # So it is tried again, for as long as the grace period allows.
        elif exchange.sign_off:
            leases.end(name)
        exchange.missed = listener.take() or (heard_in_time and not exchange.order)
        exchange.heard = heard_in_time or exchange.missed
        exchange.listening_on = listener.fileno()

    def _heartbeat(self, exchange: Exchange, held: set[tuple[int, int]]) -> None:
        began = time.monotonic()
        after_outage = self._cut_off and not self._started
        leases.renew(self._options.name, self._options.queues, exchange.slots, after_outage)
        exchange.renewed_at = began

        self._pending, self._refused = self._refused + self._pending, []
        ours = {(claim.id, claim.token): claim for claim in claims.held_by(self._options.name)}
        # An atomic job that has committed may still be running its on_commit hooks.
        missing = held - ours.keys()
        exchange.gone = missing - claims.succeeded(missing)
        exchange.cancelled = {key: claim.cancel for key, claim in ours.items() if claim.cancel}
        # A claim can commit while its answer is lost with the connection.
        known = held | {(claim.id, claim.token) for claim, _ in self._pending}
        self._pending += [hand_back(claim) for key, claim in ours.items() if key not in known]

    def _record(self) -> None:
        self._write_in_batches(len(self._pending) or 1)
        if len(self._pending) > _AFTER_A_REFUSAL:
            self._write_in_batches(_AFTER_A_REFUSAL)
        while self._pending:
            ended = self._pending[-1]
            error = self._write([ended])
            if error and (_is_slow(error) or self._write([_bare(ended, error)])):
                logger.error("Job %s's outcome has to wait (%s).", ended.claim.id, brief(error))
                self._refused.append(ended)
            self._pending.pop()

    def _write_in_batches(self, size: int) -> None:
        # A large result goes alone, so that no statement grows without bound.
        small = [ended for ended in self._pending if len(ended.outcome.result) < MIB]
        for start in range(0, len(small), size):
            if len(batch := small[start : start + size]) > 1 and self._write(batch) is None:
                written = set(map(id, batch))
                self._pending = [ended for ended in self._pending if id(ended) not in written]

    def _write(self, batch: list[Ended]) -> Exception | None:
        """Returns an error that may be an outcome's own fault. An outage is raised."""
        try:
            write(batch)
        except Exception as error:
            if db.is_outage(error) and not _is_slow(error):
                raise
            return error
        return None

    def _has_work(self) -> bool:
        # Upstream first, so that a job which moves meanwhile is met again further down.
        queues = self._options.queues
        return (
            driver.has_work(queues)
            or leases.any_unproven(self._options.name, queues)
            or claims.any_due(queues)
            or gate.any_due()
            or claims.peek(queues) is not None
        )


def _is_slow(error: Exception) -> bool:
    """One job's row may be locked, and the other jobs need not wait for that."""
    known = recognise(error)
    return known is not None and known.reason in ("lock_timeout", "statement_timeout")


def _bare(ended: Ended, error: Exception) -> Ended:
    """The same ending without the text that the database may have choked on."""
    claim, outcome = ended
    refusal = f"not kept: the database refused it ({type(error).__name__})"
    if outcome.failure:
        failure = replace(outcome.failure, reason=refusal, message="", causes="", traceback="")
        return Ended(claim, replace(outcome, reason=f"error {refusal}", failure=failure))
    return Ended(claim, replace(outcome, reason=f"result {refusal}", result=""))
