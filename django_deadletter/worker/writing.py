"""Writing a batch of outcomes: on this thread's connection, or meanwhile on a second one."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ..core.conf import MIB
from ..core.records import Claim, Outcome
from ..core.timings import timings
from ..execution.logs import brief, log_outcome, logger
from ..store import db, outcomes
from ..store.connections import cut_if_silent, discard

# With fewer, a second connection would save less than a few milliseconds.
_WORTH_A_CONNECTION = 100
_IDLE_SECONDS = 5.0


class Ended(NamedTuple):
    claim: Claim
    outcome: Outcome


def write(batch: Sequence[Ended]) -> None:
    written = outcomes.record(
        [ended.outcome for ended in batch], lock_timeout=timings().connection_timeout / 5
    )
    recorded = set(map(id, written))
    for claim, outcome in batch:
        log_outcome(claim, outcome, id(outcome) in recorded)


class SecondWriter:
    """It is only a shortcut. Whatever it fails to write is written in the usual way."""

    def __init__(self) -> None:
        self._batches: SimpleQueue[Sequence[Ended]] = SimpleQueue()
        self._answers: SimpleQueue[bool] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._in_hand: deque[Sequence[Ended]] = deque()
        self._rest_until = 0.0

    def takes(self, batch: Sequence[Ended]) -> bool:
        if len(batch) < _WORTH_A_CONNECTION or time.monotonic() < self._rest_until:
            return False
        # A claim made meanwhile would find their keys still held. A large result goes alone.
        if any(claim.key_scope or len(outcome.result) >= MIB for claim, outcome in batch):
            return False
        return db.dialect() is db.POSTGRES

    def begin(self, batch: Sequence[Ended]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._in_hand.append(batch)
        self._batches.put(batch)

    def finish(self, but: int = 0) -> list[Ended]:
        """Wait for all but the newest batches. Returns what is left to write."""
        left: list[Ended] = []
        while len(self._in_hand) > but:
            batch = self._in_hand.popleft()
            if not self._answers.get():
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
            self._answers.put(time.monotonic() >= self._rest_until and self._try(batch))

    def _try(self, batch: Sequence[Ended]) -> bool:
        connection = db.connection()
        try:
            with cut_if_silent(connection):
                if connection.connection is None:
                    db.keep_session(lock_timeout=timings().connection_timeout / 5)
                write(batch)
        except Exception as error:
            logger.debug("The second connection is not used for a while (%s).", brief(error))
            discard(connection)
            self._rest_until = time.monotonic() + timings().lease
            return False
        connection.queries_log.clear()
        return True
