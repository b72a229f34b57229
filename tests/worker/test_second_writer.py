"""The database thread, with batches that are large enough for its second connection."""

import threading

import pytest
from django.db import DataError, connection

from django_deadletter import enqueue_many
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.models import Job
from django_deadletter.store import claims, counters, db, outcomes
from django_deadletter.worker import writing
from django_deadletter.worker.database_thread import DatabaseRequest, Heartbeat, RequestHandler
from django_deadletter.worker.options import Options
from django_deadletter.worker.prefetch import ClaimRequest
from tests.support.workers import wait_until
from tests.testapp import tasks

pytestmark = pytest.mark.postgres

BATCH = 100
CLAIM = ClaimRequest(BATCH, claims.UNSUSPECTED, peek_first=False)
HEARTBEAT = Heartbeat(in_flight=set(), slots=[])


def others():
    sql = """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
             AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
    return [pid for (pid,) in db.query(sql)]


def succeeded():
    return Job.objects.filter(state="succeeded").count()


@pytest.fixture
def ask(transactional_db, monkeypatch):
    """Each call reports the jobs of the one before as done."""
    monkeypatch.setattr(writing, "_IDLE_SECONDS", 0.3)
    enqueue_many(tasks.echo, [{}] * 4 * BATCH)
    handler, held = RequestHandler(Options(1, 1, (), 1, burst=False)), []

    def send(**asked):
        ended = [writing.EndedAttempt(c, Outcome(c.id, c.token, Ending.SUCCEED)) for c in held]
        reply = handler.handle(DatabaseRequest(ended=ended, **asked))
        assert not reply.failed
        held[:] = reply.claimed.admitted
        return reply

    send(claim=CLAIM, heartbeat=HEARTBEAT)
    yield send
    wait_until(lambda: not others())  # It closes by itself.
    connection.close()


def test_a_flood_is_recorded_on_a_second_connection_with_no_further_request(ask):
    assert len(ask(claim=CLAIM).claimed.admitted) == BATCH
    wait_until(others)
    wait_until(lambda: succeeded() == BATCH)


def test_a_heartbeat_takes_no_job_that_is_being_written_for_a_lost_claim(ask):
    ask(claim=CLAIM)
    ask(heartbeat=HEARTBEAT)
    assert succeeded() == 2 * BATCH
    assert not Job.objects.filter(state="queued", worker__gt="").exists()


def test_what_the_second_connection_cannot_write_is_written_once_by_the_first(ask, monkeypatch):
    write = writing.write

    def cut_off(batch):
        if threading.current_thread() is not threading.main_thread():
            db.query("SELECT pg_terminate_backend(pg_backend_pid())")
        write(batch)

    monkeypatch.setattr(writing, "write", cut_off)
    ask(claim=CLAIM)
    ask(claim=CLAIM)
    assert ask(sign_off=True).unrecorded == 0
    assert succeeded() == counters.totals()["finished", "default", "succeeded"] == 3 * BATCH


def test_claims_wait_when_the_second_connection_is_two_batches_behind(ask, monkeypatch):
    write, may_write = writing.write, threading.Event()
    monkeypatch.setattr(writing, "write", lambda batch: may_write.wait() and write(batch))
    ask(claim=CLAIM)
    ask(claim=CLAIM)
    assert succeeded() == 0

    take, seen = claims.take, []
    monkeypatch.setattr(claims, "take", lambda *args: seen.append(succeeded()) or take(*args))
    threading.Timer(0.1, may_write.set).start()
    ask(claim=CLAIM)
    assert seen[0] >= BATCH
    ask(sign_off=True)


def test_a_burst_records_every_outcome_before_it_looks_for_more_work(ask, monkeypatch):
    seen = []
    monkeypatch.setattr(RequestHandler, "_has_work", lambda self: seen.append(succeeded()))
    for _ in range(3):
        ask(claim=CLAIM)
    # Those outcomes may be what lets a replay release its next jobs.
    ask(claim=CLAIM, check_for_work=True)
    assert seen == [4 * BATCH]


def test_one_refused_outcome_does_not_have_a_whole_flood_written_one_by_one(ask, monkeypatch):
    record, sizes, bad = outcomes.record, [], Job.objects.earliest("pk").pk

    def refuse_one(batch, **options):
        if any(outcome.id == bad for outcome in batch):
            raise DataError
        sizes.append(len(batch))
        return record(batch, **options)

    monkeypatch.setattr(outcomes, "record", refuse_one)
    for _ in range(3):
        ask(claim=CLAIM)
    assert ask().unrecorded == 1
    assert succeeded() == 4 * BATCH - 1
    assert sizes.count(1) < 64
