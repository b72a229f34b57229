"""The writing of outcomes in batches, in which one that the database refuses harms no other."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple

from msgspec.structs import replace

from ..core.conf import MIB
from ..core.records import Claim, Ending, Outcome
from ..core.timings import timings
from ..execution.logs import brief, log_outcome, logger
from ..policy.recognise import recognise
from ..store import db, outcomes, turns
from ..store.connections import cut_if_silent, discard
from .prefetch import ClaimRequest

# The size of the batches once a whole one is refused. One by one, a flood's outcomes would hold up
# the heartbeat, and halving would wait for a locked row once for each half.
_SMALL_BATCH = 64
# With fewer outcomes, a second connection would save less than a few milliseconds.
_WORTH_A_CONNECTION = 100
# The second connection closes after this long without a batch.
_IDLE_SECONDS = 5.0


class EndedAttempt(NamedTuple):
    claim: Claim
    outcome: Outcome


def hand_back(claim: Claim) -> EndedAttempt:
    """Return the ending that queues a job again, without counting an attempt."""
    return EndedAttempt(claim, Outcome(claim.id, claim.token, Ending.HAND_BACK))


class OutcomeWriter:
    """Keeps each outcome until the database has it."""

    def __init__(self) -> None:
        self.pending: list[EndedAttempt] = []
        # The outcomes that the database refused. They are tried again at each heartbeat.
        self._refused: list[EndedAttempt] = []
        self._second_writer = SecondWriter()

    @property
    def unrecorded(self) -> int:
        return len(self.pending) + len(self._refused)

    def add(self, attempts: Iterable[EndedAttempt]) -> None:
        for ended in attempts:
            if ended.outcome.is_recorded:  # The child has written it.
                log_outcome(*ended)
            else:
                self.pending.append(ended)

    def retry_refused(self) -> None:
        self.pending, self._refused = self._refused + self.pending, []

    def share(self, in_background: bool) -> None:
        """Pass the pending outcomes to the second writer, or else wait until it has none."""
        if in_background and self._second_writer.accepts(self.pending):
            self._second_writer.begin(self.pending)
            # With a batch in reserve, that writer never waits for a claim, nor a claim for it.
            self.pending = self._second_writer.finish(leave=2)
        else:
            self.pending += self._second_writer.finish()

    def pass_turns(self, worker: str, queues: Collection[str], asked: ClaimRequest) -> list[Claim]:
        """Write the pending outcomes with `turns` if it can, and return the jobs it claimed."""
        if any(len(outcome.result) >= MIB for _, outcome in self.pending):
            return []
        try:
            claimed = turns.pass_on(self.pending, worker, queues, asked.limit, asked.losses)
        except Exception as error:
            _raise_if_outage(error)
            return []  # `write_pending` finds the outcome that the database refuses.
        while claimed and self.pending:
            log_outcome(*self.pending.pop())
        return claimed

    def write_pending(self) -> None:
        """Write the outcomes all at once, else in small batches, else singly. An outage raises."""
        self._write_in_batches(len(self.pending) or 1)
        if len(self.pending) > _SMALL_BATCH:
            self._write_in_batches(_SMALL_BATCH)
        while self.pending:
            ended = self.pending[-1]
            error = _try_to_write([ended])
            if error and (_is_timeout(error) or _try_to_write([_without_text(ended, error)])):
                logger.error("Job %s's outcome has to wait (%s).", ended.claim.id, brief(error))
                self._refused.append(ended)
            self.pending.pop()

    def _write_in_batches(self, size: int) -> None:
        # A large result goes alone, so that no statement grows without bound.
        small = [ended for ended in self.pending if len(ended.outcome.result) < MIB]
        for start in range(0, len(small), size):
            batch = small[start : start + size]
            if len(batch) > 1 and _try_to_write(batch) is None:
                written = set(map(id, batch))
                self.pending = [ended for ended in self.pending if id(ended) not in written]


def write(batch: Sequence[EndedAttempt]) -> None:
    written = outcomes.record(
        [ended.outcome for ended in batch], lock_timeout=timings().lock_timeout
    )
    recorded = set(map(id, written))
    for claim, outcome in batch:
        log_outcome(claim, outcome, id(outcome) in recorded)


def _try_to_write(batch: Sequence[EndedAttempt]) -> Exception | None:
    """Write a batch, or return an error that one of its outcomes may have caused."""
    try:
        write(batch)
    except Exception as error:
        _raise_if_outage(error)
        return error
    return None


def _raise_if_outage(error: Exception) -> None:
    if db.is_outage(error) and not _is_timeout(error):
        raise error


def _is_timeout(error: Exception) -> bool:
    """Return whether a write timed out, as it does when just one job's row is locked."""
    known = recognise(error)
    return known is not None and known.reason in ("lock_timeout", "statement_timeout")


def _without_text(ended: EndedAttempt, error: Exception) -> EndedAttempt:
    """Return the same ending without the text that the database may have refused."""
    claim, outcome = ended.claim, replace(ended.outcome, log="")
    refusal = f"not kept: the database refused it ({type(error).__name__})"
    if outcome.failure:
        failure = replace(outcome.failure, reason=refusal, message="", causes="", traceback="")
        return EndedAttempt(claim, replace(outcome, reason=f"error {refusal}", failure=failure))
    return EndedAttempt(claim, replace(outcome, reason=f"result {refusal}", result=""))


class SecondWriter:
    """
    Writes large batches on a second connection, while the first claims the next jobs.

    Whatever it fails to write goes back to the first connection.
    """

    def __init__(self) -> None:
        self._batches: SimpleQueue[Sequence[EndedAttempt]] = SimpleQueue()
        self._was_written: SimpleQueue[bool] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._under_way: deque[Sequence[EndedAttempt]] = deque()
        self._rest_until = 0.0

    def accepts(self, batch: Sequence[EndedAttempt]) -> bool:
        if len(batch) < _WORTH_A_CONNECTION or time.monotonic() < self._rest_until:
            return False
        # A claim made meanwhile would find their turns and places still taken. An idempotency key
        # delays only a duplicate. A large result goes alone.
        for claim, outcome in batch:
            if claim.order_digest or claim.limits or len(outcome.result) >= MIB:
                return False
        return db.dialect() is db.POSTGRES

    def begin(self, batch: Sequence[EndedAttempt]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._under_way.append(batch)
        self._batches.put(batch)

    def finish(self, leave: int = 0) -> list[EndedAttempt]:
        """Wait for all but the newest `leave` batches, and return what could not be written."""
        left: list[EndedAttempt] = []
        while len(self._under_way) > leave:
            batch = self._under_way.popleft()
            if not self._was_written.get():
                left += batch
        return left

    def _work(self) -> None:
        connection = db.connection()
        while True:
            try:
                batch = self._batches.get(timeout=_IDLE_SECONDS if connection.connection else None)
            except Empty:
                discard(connection)
                continue
            # After a failure the next batch is not tried, so that no heartbeat waits for both.
            self._was_written.put(time.monotonic() >= self._rest_until and self._write(batch))

    def _write(self, batch: Sequence[EndedAttempt]) -> bool:
        connection = db.connection()
        try:
            with cut_if_silent(connection):
                if connection.connection is None:
                    db.keep_session(lock_timeout=timings().lock_timeout)
                write(batch)
        except Exception as error:
            logger.debug("The second connection is not used for a while (%s).", brief(error))
            discard(connection)
            self._rest_until = time.monotonic() + timings().lease
            return False
        connection.queries_log.clear()
        return True
