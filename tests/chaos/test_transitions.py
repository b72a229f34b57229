"""Any sequence of transitions leaves the tables as a simple model says."""

import sys
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta

import hypothesis
from django.db import transaction
from django.db.models import Count
from django.db.models.functions import Now
from django.utils import timezone
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from django_deadletter import errors, task
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.execution import cancelling, endings
from django_deadletter.execution.failures import describe_loss
from django_deadletter.maintenance import reaper
from django_deadletter.models import DeadLetter, Job, Key, Worker
from django_deadletter.policy.definitions import find_definition
from django_deadletter.services import casework, dismissing
from django_deadletter.services.replay import driver, starting
from django_deadletter.store import claims, counters, gate, leases, outcomes, pauses
from tests.support import inline
from tests.support.cancelling import cancel
from tests.support.letters import person

from .model import FINISHED, LIMIT, Model

LATER = 600
POLICY = {
    "idempotency_key": lambda key: key if key == "once" else None,
    "ordering_key": lambda key: key if key == "turn" else None,
    "max_attempts": 1000,
    "backoff": [LATER],
    "replay_rate": 10**6,
}
FAILURE = describe_loss("", errors.Transient())


@task(**POLICY)
def free(key): ...


@task(concurrency_limit=LIMIT, **POLICY)
def limited(key): ...


TASKS = {"free": free, "limited": limited}
WORKERS = st.sampled_from("ab")
# Deaths more often, because half of the rules need one.
# Only the gate makes a claim a duplicate. A hold needs an outage and a wait needs a journal, and
# the model has neither.
_ANY = [ending for ending in Ending if ending not in (Ending.DUPLICATE, Ending.HOLD, Ending.WAIT)]
ENDINGS = st.sampled_from([Ending.DIE, Ending.HAND_BACK, *_ANY, Ending.DIE])
PICKS = st.integers(0, 11)


def pick(items, number):
    """A list of none or one."""
    return [items[number % len(items)]] if items else []


class Queue(RuleBasedStateMachine):
    def __init__(self, user):
        super().__init__()
        self.signed = {"user": user, "reason": "the model says so"}
        self.undo = ExitStack()
        self.undo.enter_context(transaction.atomic())
        self.model = Model()
        # The claims that hold, by job, and the ones that no longer do.
        self.held, self.stale = {}, []
        self.unreleased = []

    @initialize(name=st.sampled_from(list(TASKS)), ending=ENDINGS)
    def begin_with_a_crowd_and_a_death(self, name, ending):
        self.enqueue(name, ["turn", "once", "once", "turn", "", ""], is_later=False)
        self.work("a", [Ending.DIE, ending], 0, None)

    def teardown(self):
        with self.undo:
            if not sys.exception():
                self._recover()
            transaction.set_rollback(True)

    def _recover(self):
        """From wherever the steps have led, every job can still be brought to an end."""
        if self.model.paused:
            self.pause_or_resume("")
        self.replay(None)
        for name in TASKS:  # These come between a bulk replay and its release.
            self.enqueue(name, ["once"], is_later=False)
        self.drive()
        self.cancel(len(self.stale) % 3)
        while self.model.where(state="scheduled"):
            self.promote(0, by_a_person=True)
        self._claim_all("a")
        while self.held:
            self.work("a", [Ending.SUCCEED] * len(self.held), 0, None)
            self._claim_all("a")
        self.the_tables_agree()

    @rule(
        name=st.sampled_from(list(TASKS)),
        keys=st.lists(st.sampled_from(["once", "turn", ""]), min_size=1, max_size=3),
        is_later=st.sampled_from([False, False, True]),
    )
    def enqueue(self, name, keys, is_later):
        when = timezone.now() + timedelta(seconds=LATER) if is_later else None
        for key in keys:
            job_id = int(TASKS[name].using(run_after=when).enqueue(key).id)
            self.model.add(job_id, name, key, "scheduled" if is_later else "waiting")

    @rule(worker=WORKERS, limit=st.none() | st.integers(1, 3))
    def claim(self, worker, limit):
        if limit:
            self._claim(worker, limit)
        else:
            self._claim_all(worker)

    def _claim(self, worker, limit):
        leases.renew(worker, (), (), after_outage=False)
        admitted, duplicates, count = claims.take(worker, (), limit, range(1000))
        assert count <= limit
        for claim in admitted:
            job = self.model.jobs[claim.id]
            assert self.model.may_run(job), job
            self.model.start(job)
            self.held[job.id] = claim
        for claim in duplicates:
            job = self.model.jobs[claim.id]
            assert job.state == "waiting" and self.model.is_duplicate(job), job
            self.model.end(job, "skip")
        return count

    def _claim_all(self, worker):
        """With no help from maintenance: whatever makes room has to wake the job that gets it."""
        while self._claim(worker, 100):
            pass
        for job in self.model.where(state="waiting"):
            assert not self.model.may_run(job), job

    @rule(
        worker=WORKERS,
        endings=st.lists(ENDINGS, min_size=1, max_size=3),
        number=PICKS,
        late=st.none() | ENDINGS,
    )
    def work(self, worker, endings, number, late):
        """One batch of outcomes, with late ones for every earlier claim of the same jobs."""
        self._claim_all(worker)
        held = list(self.held.values())
        held = held[number % (len(held) or 1) :]
        ended = list(zip(held, endings, strict=False))
        valid = [self._outcome(claim, ending) for claim, ending in ended]
        same = {claim.id: ending for claim, ending in ended}
        stale = [claim for claim in self.stale if claim.id in same or late]
        batch = [self._outcome(claim, late or same[claim.id]) for claim in stale] + valid

        recorded = outcomes.record(batch)

        assert sorted(map(id, recorded)) == sorted(map(id, valid))
        for outcome in valid:
            self._ended(outcome.id, outcome.ending)

    def _outcome(self, claim, ending):
        if claim.cancel or ending in (Ending.CANCEL, Ending.CANCEL_UNSTARTED):
            started = ending is Ending.CANCEL
            report = endings.cancellation("no", has_started=started)
            return endings.decide(report, claim, find_definition(claim.task))
        failure = FAILURE if ending in (Ending.RETRY, Ending.DIE, Ending.SUSPECT) else None
        return Outcome(claim.id, claim.token, ending, delay=LATER, failure=failure)

    def _ended(self, job_id, ending):
        self.model.end(self.model.jobs[job_id], str(ending))
        self.stale.append(self.held.pop(job_id))

    @precondition(lambda self: self.held)
    @rule(worker=WORKERS)
    def lose(self, worker):
        Worker.objects.filter(name=worker).update(lease=0, heartbeat_at=Now() - timedelta(0, 1))
        lost = [claim.id for claim in self.held.values() if claim.worker == worker]
        assert reaper.reap() == len(lost)
        for job_id in lost:
            self._ended(job_id, "retry" if len(lost) == 1 else "suspect")

    @precondition(lambda self: self.model.where(state="scheduled"))
    @rule(number=PICKS, by_a_person=st.booleans())
    def promote(self, number, by_a_person):
        scheduled = self.model.where(state="scheduled")
        for job in pick(scheduled, number):
            if by_a_person:
                assert cancelling.run_now(job.id)
            else:
                Job.objects.filter(pk=job.id).update(run_at=Now() - timedelta(seconds=1))
            job.state = "waiting"
        claims.promote()
        for job in self.model.where(state="scheduled", is_cancelled=True):
            job.state = "waiting"

    @rule(what=st.sampled_from(["queue", *TASKS]))
    def pause_or_resume(self, what):
        """One pause at a time, or most of the steps would find nothing to do."""
        if self.model.paused:
            assert pauses.resume(list(pauses.in_force().values_list("digest", flat=True)))
        elif what == "queue":
            pauses.pause(Key.Kind.QUEUE_PAUSE, ["default"], None, "")
        else:
            pauses.pause(Key.Kind.TASK_PAUSE, [TASKS[what].module_path], None, "")
        self.model.paused = None if self.model.paused else what

    @rule(number=PICKS)
    def cancel(self, number):
        for job in pick(sorted(self.model.jobs.values(), key=lambda job: -job.replays), number):
            assert (cancel(job.id, "no") is None) == (job.state in FINISHED)
            job.is_cancelled = job.state not in FINISHED
            if job.state in ("waiting", "scheduled"):
                self.model.start(job)
                self.model.end(job, "cancel_unstarted")

    @precondition(lambda self: self.model.where(letter="open"))
    @rule(number=st.none() | PICKS)
    def replay(self, number):
        """One dead letter in any state, or all of them."""
        jobs = [job for job in self.model.jobs.values() if job.letter]
        jobs = jobs if number is None else pick(jobs, number)
        plan = starting.preview(self._letters(jobs))
        receipt = starting.replay(plan.selection, now=True, force=True, **self.signed)

        ready = [job for job in jobs if job.letter == "open" and self.model.may_replay(job)]
        # Of those with one idempotency key, the newest.
        ready = [*{job.task if job.key == "once" else job.id: job for job in ready}.values()]
        assert {verdict.job for verdict in receipt.done} == {job.id for job in ready}
        for job in ready:
            job.letter = "replaying"
        if len(ready) == 1:
            self.model.release(ready[0])
        else:
            self.unreleased += ready

    @precondition(lambda self: self.unreleased)
    @rule()
    def drive(self):
        driver.drive()
        while self.unreleased:
            self.model.release(self.unreleased.pop(0))

    @rule(number=PICKS)
    def dismiss_or_reopen(self, number):
        for job in pick([job for job in self.model.jobs.values() if job.letter], number):
            dismissal = dismissing.preview(self._letters([job])).selection
            reopening = casework.preview_reopening(self._letters([job])).selection
            dismissing.dismiss(dismissal, **self.signed)
            casework.reopen(reopening, **self.signed)
            gate.check_due()
            job.holds_key &= job.letter != "open"
            job.letter = {"open": "dismissed", "dismissed": "open"}.get(job.letter, job.letter)
            self._claim_all("b")

    def _letters(self, jobs):
        return DeadLetter.objects.filter(job__in=[job.id for job in jobs])

    @invariant()
    def the_tables_agree(self):
        columns = ("attempts", "replays", "dead_letter__state", Count("history"))
        rows = Job.objects.order_by("pk").values_list("state", *columns)
        found = [("waiting" if s in ("queued", "blocked") else s, *rest) for s, *rest in rows]
        jobs = self.model.jobs.values()
        assert found == [(j.state, j.attempts, j.replays, j.letter, j.history) for j in jobs]
        finished = Counter(("default", job.state) for job in jobs if job.state in FINISHED)
        assert Counter(counters.of(counters.totals(), "finished")) == finished


def test_any_sequence_of_transitions_leaves_the_tables_as_the_model_says(db, settings):
    # So wide a canary holds no replay back.
    settings.DEADLETTER = {"REPLAY_CANARY": 100, "REPLAY_HALT_SHARE": 1}
    user = person(group="supervisors")
    budget = hypothesis.settings(
        max_examples=15,
        stateful_step_count=30,
        suppress_health_check=list(hypothesis.HealthCheck),
        # Shrinking would outlast the test's time-out.
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(lambda: Queue(user), settings=budget)


def test_a_late_outcome_does_not_count_beside_that_of_the_claim_that_holds(db):
    free.enqueue("")
    (late,) = inline.claim()
    outcomes.record([Outcome(late.id, late.token, Ending.HAND_BACK)])
    (held,) = inline.claim()
    batch = [Outcome(claim.id, claim.token, Ending.SUCCEED) for claim in (late, held)]
    assert outcomes.record(batch) == batch[1:]
    assert counters.totals()["finished", "default", "succeeded"] == 1
