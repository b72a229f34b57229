"""When to claim, how many jobs, and which."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..core.conf import config
from ..core.timings import timings
from ..execution.logs import logger
from ..store.claims import ALONE_AFTER, MAY_SHARE, MUST_RUN_ALONE, UNSUSPECTED
from ..store.wakeups import QUIET_SECONDS

# Claim ahead as many jobs as were finished in this long, counting only those quicker than it.
_AHEAD_SECONDS = 0.05
_MOST_AHEAD = 2000
_GROWTH = 4
_FIRST_PAUSE = 5.0


class Order(NamedTuple):
    limit: int
    losses: range
    # Without reason to expect work, a read that takes no lock comes first.
    peek_first: bool


class Intake:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.next_poll = 0.0
        # The most `shared_losses` among the jobs that are next in line.
        self.suspicion = 0
        self._expecting = False
        self._poll_delay = QUIET_SECONDS
        self._quick: deque[float] = deque(maxlen=_MOST_AHEAD)
        self._latest_seconds = _AHEAD_SECONDS
        # It rises slowly, so that one slower job is not taken for the rule.
        self._usual_seconds = 0.0
        self._alone = False
        self._pause = _FIRST_PAUSE
        self._pause_ends = self._next_pause = 0.0

    def finished(self, seconds: Sequence[float], now: float) -> None:
        self.next_poll = now
        if quick := [taken for taken in seconds if taken < _AHEAD_SECONDS]:
            self._quick += [now] * len(quick)
            self._latest_seconds = max(sum(quick) / len(quick), 1e-6)
            self._usual_seconds = min(self._latest_seconds, 2 * self._usual_seconds or 1e-5)

    def can_wait(self, held: int, exchange_seconds: float) -> float:
        """For how long the next exchange can be put off, and grow, with no slot going idle."""
        stock = (held - self.slots) * self._usual_seconds / self.slots
        return min(stock - 2 * exchange_seconds, _AHEAD_SECONDS / 2)

    def expect_work(self) -> None:
        self._expecting, self.next_poll, self._poll_delay = True, 0.0, QUIET_SECONDS

    def look_soon(self, now: float) -> None:
        self._poll_delay = QUIET_SECONDS
        self.next_poll = min(self.next_poll, now + QUIET_SECONDS)

    def room(self, held: int, now: float) -> Order | None:
        """What could be claimed now, beside `held` unfinished jobs."""
        if self._alone and held:
            return None
        self._alone = False
        if self.suspicion < ALONE_AFTER:
            self._pause, self._next_pause = _FIRST_PAUSE, 0.0
        elif not held:
            return Order(1, MUST_RUN_ALONE, peek_first=False)
        elif self._is_making_room(now):
            return None

        while self._quick and self._quick[0] < now - _AHEAD_SECONDS:
            self._quick.popleft()
        # A suspect is never claimed ahead, so while one is next in line nothing is.
        ahead = 0 if self.suspicion else self._ahead()
        limit = self.slots + ahead - held
        losses = UNSUSPECTED if ahead else MAY_SHARE
        return Order(limit, losses, not self._expecting) if limit > 0 else None

    def filled(self, order: Order, claimed: int, now: float, is_listening: bool) -> None:
        self._alone = bool(claimed) and order.losses == MUST_RUN_ALONE
        self._expecting = claimed == order.limit
        if claimed:
            self._poll_delay = QUIET_SECONDS
        self.next_poll = now if self._expecting else now + self._poll_delay
        # Maintenance polls for us too, so a listener's own poll only matters if that hangs.
        longest = timings().poll_while_listening if is_listening else config().POLL_INTERVAL
        self._poll_delay = min(self._poll_delay * 2, longest)

    def _ahead(self) -> int:
        """Slots that were mostly waiting for jobs would have finished more."""
        finished = len(self._quick)
        possible = int(self.slots * _AHEAD_SECONDS / self._latest_seconds)
        return max(finished, min(_GROWTH * finished, possible, _MOST_AHEAD))

    def _is_making_room(self, now: float) -> bool:
        """
        Stop claiming so that a job can run alone, in pauses that double in length.

        Without the breaks between them, one long job would idle every other slot until it ended.
        """
        if now >= self._next_pause:
            self._pause_ends, self._next_pause = now + self._pause, now + 5 * self._pause
            logger.warning("A job must run alone, so none is claimed for up to %g s.", self._pause)
            self._pause *= 2
        return now < self._pause_ends
