"""
The rules of a breaker, which holds jobs back during an outage.

    closed --(failures in a row)--> tripped --(a success)--> recovering --(time)--> closed

Every task and every service has one. The option `breaker` changes only when it trips, and makes it
hold every job for as long as it takes.
"""

import math

import msgspec
from django.db.models import Q
from msgspec.structs import replace

from ....core.conf import config
from ....core.records import Claim, Ending, Outcome, Symptom
from ....errors import RETRYABLE, Category
from ....models import Job
from ... import db
from .base import LockedKey, Queued

# With no `breaker` set, failures of this many different jobs in a row begin an outage.
JOBS_TO_TRIP = 5
# The seconds between probes: soon after a short failure, and once a minute in a long outage.
_FIRST_PROBE, _SLOWEST_PROBE = 1.0, 60.0
# A probe that leaves a doubt costs a person's time. The wait after one doubles up to 20 minutes,
# which makes 15 probes in three hours.
_FIRST_PROBE_AFTER_DOUBT, _SLOWEST_PROBE_AFTER_DOUBT = 5.0, 1200.0
# After a success the backlog returns in steps of a second, each half as large again as the last.
_FIRST_STEP, _STEP_GROWTH, _RECOVERY_SECONDS = 4, 1.5, 30

# What trips a `breaker` that the project has set, besides a doubt.
TRIPPING = (Category.TRANSIENT, Category.UNAUTHORIZED)
_HAS_RUN = (Ending.SUCCEED, Ending.SKIP, Ending.DIE, Ending.RETRY)


class BreakerState(msgspec.Struct, omit_defaults=True, gc=False):
    """The text of `Key.breaker`."""

    # The first few different jobs that have failed in a row, and when the latest failure was.
    jobs: tuple[int, ...] = ()
    failed_at: float = 0.0
    # 1 once a failure has left a doubt, and 1 more for each probe that has.
    doubts: int = 0
    # When the outage began. It is the same outage if it trips again before the backlog is back.
    began_at: float = 0.0
    # How many probes have started, and the job and the start of the latest.
    probes: int = 0
    probe: int | None = None
    probed_at: float = 0.0
    # The latest probe that was taken from the old end of the backlog.
    oldest_probe: int = 0
    # Whether all retries have been woken, because the outage is past its limit.
    has_freed_retries: bool = False
    # How many jobs have been woken since the success.
    returned: int = 0

    def earlier_by(self, seconds: float) -> str:
        """Return the text of this state with its times moved back, for tests."""
        times = {name: getattr(self, name) for name in ("failed_at", "began_at", "probed_at")}
        moved = {name: time and time - seconds for name, time in times.items()}
        return msgspec.json.encode(replace(self, **moved)).decode()


class BreakerKey(LockedKey):
    """
    A key with a breaker.

    It uses `failures` (those in a row), `note` and `last_job` (the latest of them), `breaker`,
    `paused_at` (when it tripped) and `paused_until` (its next probe, or the end of its recovery).
    A running probe is among the `holders`.
    """

    released_by = tuple(Ending)
    still_holds = Q(state=Job.State.RUNNING)

    @property
    def threshold(self) -> int | None:
        """The `breaker` that the project has set, if it has."""
        raise NotImplementedError

    @property
    def state(self) -> BreakerState:
        return msgspec.json.decode(self.row.breaker or "{}", type=BreakerState)

    @property
    def is_tripped(self) -> bool:
        return self.row.paused_at is not None

    @property
    def began_at(self) -> float:
        return self.state.began_at or self.row.paused_at or 0.0

    def is_recovering(self, now: float) -> bool:
        return self.row.paused_at is None and now < (self.row.paused_until or 0)

    def is_past_limit(self, now: float) -> bool:
        return not self.threshold and now >= self.began_at + config().OUTAGE_LIMIT

    def holds(self, is_retry: bool, now: float) -> bool:
        """Return whether such a job has to wait, unless it is the probe."""
        if not self.is_tripped or self.threshold:
            return self.is_tripped
        return not self.is_past_limit(now) if is_retry else bool(self.state.doubts)

    # Admission

    def room(self, now: float) -> float:
        return math.inf

    def lets_pass(self, claim: Claim, now: float) -> bool:
        if self.holds(bool(claim.budget), now) and not self._may_probe(now):
            return claim.id in self.row.holders
        return super().lets_pass(claim, now)

    def take(self, claim: Claim, now: float) -> None:
        if self.holds(bool(claim.budget), now):
            self.add_holder(claim.id)
            self._change(probes=self.state.probes + 1, probe=claim.id, probed_at=now)

    def blocks_in_bulk(self, job: Queued, now: float) -> bool:
        return self.holds(bool(job.budget), now) or not self.room(now)

    def _may_probe(self, now: float) -> bool:
        return now >= (self.row.paused_until or 0) and not self._is_probe(self.state.probe)

    def _is_probe(self, job_id: int | None) -> bool:
        """Return whether this job is running as the probe."""
        return self.is_tripped and job_id == self.state.probe and job_id in self.row.holders

    # The end of an attempt

    def spares(self, outcome: Outcome, now: float) -> bool:
        """Return whether a failed job goes back to wait, and its attempt does not count."""
        if not self.is_tripped or self.is_past_limit(now):
            return False
        if self.threshold:
            return outcome.symptom in (Symptom.DOWN, Symptom.DENIED)
        is_last = outcome.ending is not Ending.RETRY
        return outcome.symptom is Symptom.DOWN and (is_last or self._is_probe(outcome.id))

    def release(self, outcome: Outcome, now: float) -> None:
        failure, is_probe = outcome.own_failure, self._is_probe(outcome.id)
        self.drop_holder(outcome.id)
        if self._is_answer(outcome):
            self._close(now)
        elif is_probe and failure:
            self._plan_probe(outcome, now)

    def count_failure(self, outcome: Outcome, now: float) -> None:
        """Count a failure, if it is of the kind that trips this breaker. Call `release` first."""
        if not (outcome.failure and self._counts(outcome)):
            return
        row, state = self.row, self.state
        row.failures, row.last_job = row.failures + 1, outcome.id
        jobs = tuple(dict.fromkeys((*state.jobs, outcome.id)))[:JOBS_TO_TRIP]
        self._change(jobs=jobs, failed_at=now)
        is_enough = row.failures >= self.threshold if self.threshold else len(jobs) == JOBS_TO_TRIP
        if outcome.symptom is Symptom.DOUBT and not state.doubts:
            self._change(doubts=1)
            if self.is_tripped:
                row.paused_until = now + _FIRST_PROBE_AFTER_DOUBT
        if is_enough and not self.is_tripped:
            is_same = self.is_recovering(now) and row.check_at is not None
            self._change(began_at=state.began_at if is_same else now)
            first_probe = _FIRST_PROBE_AFTER_DOUBT if self.state.doubts else _FIRST_PROBE
            row.paused_at, row.paused_until = now, now + first_probe
        if self.is_tripped:
            row.note = outcome.failure.reason

    def _counts(self, outcome: Outcome) -> bool:
        if not self.threshold:
            return outcome.symptom in (Symptom.DOWN, Symptom.DOUBT)
        category = outcome.own_failure and outcome.own_failure.category
        return category in TRIPPING or bool(outcome.symptom and category != Category.TIMEOUT)

    def _is_answer(self, outcome: Outcome) -> bool:
        """Return whether an outcome shows that the provider works."""
        if not self.threshold:
            return outcome.ending is Ending.SUCCEED
        category = outcome.failure and outcome.failure.category
        says_nothing = category in (*RETRYABLE, Category.EFFECT_IN_DOUBT) or outcome.is_cancelled
        return outcome.ending in _HAS_RUN and not (says_nothing or self._counts(outcome))

    def _close(self, now: float) -> None:
        """Forget the failures. If the breaker had tripped, its backlog begins to return."""
        row = self.row
        if self.is_tripped:
            began_at = self.began_at
            self.resume()
            row.paused_until = now + _RECOVERY_SECONDS
            self._change(began_at=began_at)
        elif row.failures:
            row.failures, row.note = 0, ""
            self._change(jobs=(), doubts=0)

    def _plan_probe(self, outcome: Outcome, now: float) -> None:
        """Set the time of the next probe, after one that has failed."""
        assert outcome.failure
        if outcome.failure.category == Category.EFFECT_IN_DOUBT and outcome.ending is Ending.DIE:
            doubts = self.state.doubts
            wait = min(_FIRST_PROBE_AFTER_DOUBT * 2 ** min(doubts, 16), _SLOWEST_PROBE_AFTER_DOUBT)
            self._change(doubts=doubts + 1)
        else:
            wait = min(max(_FIRST_PROBE, (now - (self.row.paused_at or now)) / 4), _SLOWEST_PROBE)
        asked = outcome.failure.retry_after or 0.0
        self.row.paused_until = now + max(wait, min(asked, _SLOWEST_PROBE_AFTER_DOUBT))

    def _change(self, **changes: object) -> None:
        self.row.breaker = msgspec.json.encode(replace(self.state, **changes)).decode()

    # Waking

    def opens_at(self, now: float) -> float:
        until = self.row.paused_until or 0
        if self.is_recovering(now):
            return now + ((until - now) % 1 or 1)
        return until if until > now else math.inf

    def lock_jobs_to_wake(self, now: float, most: int) -> tuple[list[int], float]:
        if self.is_tripped:
            return self._lock_jobs_during_outage(now, most)
        if not self.is_recovering(now):
            return super().lock_jobs_to_wake(now, most)
        steps = 1 + int(now + _RECOVERY_SECONDS - (self.row.paused_until or 0))
        so_far = int(_FIRST_STEP * (_STEP_GROWTH**steps - 1) / (_STEP_GROWTH - 1))
        room = min(self.room(now), max(so_far - self.state.returned, 0))
        woken = self._lock_next(int(min(room, most)))
        self._change(returned=self.state.returned + len(woken))
        return woken, room

    def _lock_jobs_during_outage(self, now: float, most: int) -> tuple[list[int], float]:
        """Lock the jobs that must not wait any longer, and a probe if one is due."""
        woken = self._lock_expired(most)
        if self.is_past_limit(now) and not self.state.has_freed_retries:
            retries = self._lock_blocked(most, "budget <> ''")
            self._change(has_freed_retries=not retries)
            woken += (place.id for place in retries)
        wanted = len(woken)
        if self._may_probe(now) and self.room(now):
            woken += self._lock_probe()
            wanted += 1
        # With a full batch, the next one follows at once.
        return [*dict.fromkeys(woken)][:most], wanted + (wanted >= most)

    def _lock_probe(self) -> list[int]:
        """
        Lock by turns the newest job and the oldest that has not been a probe yet.

        So no set of jobs that can never succeed makes every probe fail.
        """
        if not self.state.probes % 2:
            return [place.id for place in self._lock_blocked(1, order="priority, id DESC")]
        found = self._lock_blocked(1, f"id + 0 > {self.state.oldest_probe}", prepare=None)
        ids = [place.id for place in found or self._lock_blocked(1)]
        self._change(oldest_probe=max(ids, default=0))
        return ids

    def _lock_expired(self, most: int) -> list[int]:
        sql = db.dialect()
        found = self._lock_blocked(most, f"expires_at <= {sql.epoch(sql.now)}", "expires_at")
        return [place.id for place in found]
