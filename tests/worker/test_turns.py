"""The next job of an ordering key, claimed by the statement that records the one before."""

import threading

import pytest
from django.db import connection, transaction

from django_deadletter import enqueue_many
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.models import Job, Key
from django_deadletter.store import claims, counters, db, outcomes, pauses, turns
from django_deadletter.worker.database_thread import DatabaseRequest, RequestHandler
from django_deadletter.worker.options import Options
from django_deadletter.worker.prefetch import ClaimRequest
from django_deadletter.worker.writing import EndedAttempt
from tests.support import inline
from tests.testapp import tasks
from tests.testapp.tasks import flows

pytestmark = pytest.mark.postgres


@pytest.fixture
def first_in_line(transactional_db, settings):
    """Enqueue a job for each of `keys`, and return the claims that pass the gate."""

    def enqueue(keys="aaa", **policy):
        policy["ordering_key"] = "{key}"
        settings.DEADLETTER = {"OVERRIDES": {flows.module_path: policy}}
        enqueue_many(flows, [{"key": key, "n": n} for n, key in enumerate(keys)])
        return inline.claim(len(keys))

    db.keep_session(lock_timeout=1)
    yield enqueue
    connection.close()


def states():
    return list(Job.objects.order_by("pk").values_list("state", flat=True))


def ended(held, ending=Ending.SUCCEED, result="1"):
    return [EndedAttempt(claim, Outcome(claim.id, claim.token, ending, result)) for claim in held]


def pass_on(held, queues=(), ending=Ending.SUCCEED):
    return turns.pass_on(ended(held, ending), "next", queues, 5, claims.UNSUSPECTED)


def ask(attempts, limit):
    claim = ClaimRequest(limit, claims.UNSUSPECTED, peek_first=True)
    handler = RequestHandler(Options(1, 1, (), 1, burst=False))
    reply = handler.handle(DatabaseRequest(ended=attempts, claim=claim))
    assert not reply.failed and not reply.unrecorded
    return reply.claimed.admitted


def test_it_leaves_the_rows_and_counters_that_an_outcome_and_a_claim_would(first_in_line):
    def added_counts(work):
        before = counters.totals()
        work()
        return {name for name, n in counters.totals().items() if n != before[name]}

    def rows(first):
        columns = "state", "result", "attempts", "worker", "reason", "unique_digest", "blocked_on"
        jobs = Job.objects.filter(order_digest=first.order_digest).order_by("pk")
        key = Key.objects.get(digest=first.order_digest)
        assert key.holders == [key.last_job] == [jobs[1].pk]
        return list(jobs.values_list(*columns)[:2]), key.check_at is None

    def the_long_way():
        outcomes.record([ended([slow])[0].outcome])
        inline.claim(worker="next")

    quick, slow = first_in_line("ababab", unique_key="{n}")
    assert added_counts(lambda: pass_on([quick], ["default"])) == added_counts(the_long_way)
    assert rows(quick) == rows(slow)
    assert counters.totals()["finished", "default", "succeeded"] == 2


@pytest.mark.parametrize(
    ("keys", "limit", "after"),
    [("abab", 2, ["running"] * 2), ("abab", 1, ["running", "queued"]), ("aba", 2, ["running"])],
    ids=["passed on", "beyond the limit", "a key has run out"],
)
def test_a_batch_is_recorded_and_counted_once_either_way(first_in_line, keys, limit, after):
    assert len(ask(ended(first_in_line(keys)), limit)) == after.count("running")
    assert states() == ["succeeded"] * 2 + after
    assert counters.totals()["finished", "default", "succeeded"] == 2


def test_a_result_that_the_database_refuses_stops_no_key(first_in_line):
    assert len(ask(ended(first_in_line("aa"), result="\0"), limit=2)) == 1
    assert states() == ["succeeded", "running"]


def pause():
    with db.transaction():
        pauses.pause(Key.Kind.TASK_PAUSE, [flows.module_path], None, "")


def change(place, **columns):
    return lambda: Job.objects.filter(pk=Job.objects.order_by("pk")[place].pk).update(**columns)


OBSTACLES = {
    "a queued job": tasks.echo.using(priority=9).enqueue,
    "a pause": pause,
    "a lost claim": change(0, token=1),
    "a replay": change(0, replays=1),
    "effects": change(0, has_effects=True),
    "not due": change(1, state="scheduled", blocked_on=None),
    "another queue": change(1, queue="mail"),
    "an idempotency key": change(1, key_digest="x"),
    "a limit": change(1, limits="{}"),
    "a suspect": change(1, shared_losses=1),
    "cancelled": change(1, cancel="stop"),
    "brokered": change(1, is_brokered=True),
}


def test_it_does_nothing_unless_the_case_is_plain(first_in_line):
    held = first_in_line()
    for name, obstacle in OBSTACLES.items():
        with transaction.atomic():
            obstacle()
            before = states()
            assert (pass_on(held, ["default"]), states()) == ([], before), name
            transaction.set_rollback(True)
    assert pass_on(held, ending=Ending.RETRY) == []
    assert len(pass_on(held)) == 1
    assert pass_on(held) == []


def test_it_waits_for_no_lock(first_in_line):
    held, passed = first_in_line("aa"), []

    def elsewhere():
        db.keep_session(lock_timeout=1)
        passed.append(pass_on(held))
        connection.close()

    for row in [*Job.objects.all(), Key.objects.get()]:
        with transaction.atomic():
            type(row).objects.select_for_update().get(pk=row.pk)
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
    assert (passed, states()) == ([[], [], []], ["running", "blocked"])
