"""
The supervisor's rules for when to claim, how many jobs, and which.

A suspect is a job that was lost together with others. After a few such losses it must run alone.
"""

from bisect import bisect_left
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
# A key's new job waits behind all that is claimed ahead, so that is at most this for each fair key.
_AHEAD_FOR_A_FAIR_KEY = 24
# The most by which the number claimed ahead multiplies from one claim to the next.
_GROWTH = 4
# The first pause in claiming that makes room for a job that must run alone.
_FIRST_PAUSE = 5.0


class ClaimRequest(NamedTuple):
    limit: int
    # Only jobs whose `shared_losses` is in this range are claimed.
    losses: range
    # Without reason to expect work, a read that takes no lock comes first.
    peek_first: bool


class Prefetch:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.next_poll = 0.0
        # The most `shared_losses` among the jobs that are next in line.
        self.suspicion = 0
        self._expecting = False
        self._poll_delay = QUIET_SECONDS
        # When each of the latest quick jobs finished.
        self._quick_finishes: deque[float] = deque(maxlen=_MOST_AHEAD)
        self._latest_seconds = _AHEAD_SECONDS
        # This estimate rises slowly, so that one slower job is not taken for the rule.
        self._usual_seconds = 0.0
        # How long the last database request took.
        self.request_seconds = 0.0
        # The number last claimed ahead, and the bound on it after jobs went back, with its time.
        self._last_ahead = 0
        self._bound, self._bound_at = float(_MOST_AHEAD), 0.0
        self._fair_bound = _MOST_AHEAD
        self._alone = False
        self._pause = _FIRST_PAUSE
        self._pause_ends = self._next_pause = 0.0

    def note_finished(self, seconds: Sequence[float], now: float) -> None:
        """Note that jobs have finished, and how long each took."""
        self.next_poll = now
        if quick := [taken for taken in seconds if taken < _AHEAD_SECONDS]:
            self._quick_finishes += [now] * len(quick)
            self._latest_seconds = max(sum(quick) / len(quick), 1e-6)
            self._usual_seconds = min(self._latest_seconds, 2 * self._usual_seconds or 1e-5)

    def note_unstarted(self, now: float) -> None:
        """Note that jobs were claimed too early, as when the processors are busy, and go back."""
        self._bound, self._bound_at = max(self._last_ahead / 2, 1), now

    def can_wait(self, held: int) -> float:
        """Return how long the next database request can wait, and grow, with no slot going idle."""
        seconds_of_work = (held - self.slots) * self._usual_seconds / self.slots
        return min(seconds_of_work - 2 * self.request_seconds, _AHEAD_SECONDS / 2)

    def expect_work(self) -> None:
        self._expecting, self.next_poll, self._poll_delay = True, 0.0, QUIET_SECONDS

    def poll_soon(self, now: float) -> None:
        self._poll_delay = QUIET_SECONDS
        self.next_poll = min(self.next_poll, now + QUIET_SECONDS)

    def next_claim(self, held: int, now: float) -> ClaimRequest | None:
        """Return the claim that fits beside `held` unfinished jobs, or None if there is no room."""
        if self._alone and held:
            return None
        self._alone = False
        if self.suspicion < ALONE_AFTER:
            self._pause, self._next_pause = _FIRST_PAUSE, 0.0
        elif not held:
            return ClaimRequest(1, MUST_RUN_ALONE, peek_first=False)
        elif self._is_making_room(now):
            return None

        # A suspect is never claimed ahead, so while one is next in line nothing is.
        ahead = 0 if self.suspicion else self._ahead(now)
        limit = self.slots + ahead - held
        if limit > 0:
            self._last_ahead = ahead
        losses = UNSUSPECTED if ahead else MAY_SHARE
        return ClaimRequest(limit, losses, not self._expecting) if limit > 0 else None

    def note_claimed(
        self, request: ClaimRequest, claimed: int, now: float, is_listening: bool
    ) -> None:
        """Note how many jobs a claim got, and set the time of the next poll."""
        self._alone = bool(claimed) and request.losses == MUST_RUN_ALONE
        self._expecting = claimed == request.limit
        if claimed:
            self._poll_delay = QUIET_SECONDS
        self.next_poll = now if self._expecting else now + self._poll_delay
        # Maintenance's idle poll finds jobs too, so a listener's poll only matters if that hangs.
        longest = timings().poll_while_listening if is_listening else config().POLL_INTERVAL
        self._poll_delay = min(self._poll_delay * 2, longest)

    def note_fair_keys(self, keys: int, other_jobs: int) -> None:
        """Note how many fair keys a claim had jobs of, and how many jobs with no such key."""
        self._fair_bound = _AHEAD_FOR_A_FAIR_KEY * keys + 2 * other_jobs if keys else _MOST_AHEAD

    def _ahead(self, now: float) -> int:
        """Return how many jobs to claim beyond one for each slot."""
        finished = self._finished_since(now - _AHEAD_SECONDS)
        # Slots that were mostly waiting for jobs could have finished more. They may have waited for
        # all of a long request, so the time before it counts too.
        grown = _GROWTH * self._finished_since(now - _AHEAD_SECONDS - self.request_seconds)
        possible = self.slots * _AHEAD_SECONDS / self._latest_seconds
        # The bound doubles every second.
        bound = self._bound * 2 ** min(now - self._bound_at, 20)
        return min(max(finished, int(min(grown, possible, bound))), self._fair_bound)

    def _finished_since(self, moment: float) -> int:
        return len(self._quick_finishes) - bisect_left(self._quick_finishes, moment)

    def _is_making_room(self, now: float) -> bool:
        """
        Return whether claiming is paused so that a job can run alone.

        The pauses double in length. Without breaks between them, one long job would idle every
        other slot until it ended.
        """
        if now >= self._next_pause:
            self._pause_ends, self._next_pause = now + self._pause, now + 5 * self._pause
            logger.warning("A job must run alone, so none is claimed for up to %g s.", self._pause)
            self._pause *= 2
        return now < self._pause_ends
