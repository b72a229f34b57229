"""How many statements a batch of jobs costs, whatever its size. Each is a round trip."""

from contextlib import contextmanager

import pytest
from django.db import connection

from django_deadletter import enqueue_many, task
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.models import Job
from django_deadletter.store import claims
from django_deadletter.worker.database_thread import DatabaseRequest, RequestHandler
from django_deadletter.worker.options import Options
from django_deadletter.worker.prefetch import ClaimRequest
from django_deadletter.worker.writing import EndedAttempt
from tests.support import inline

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

BATCH = 20
CLAIM = ClaimRequest(3 * BATCH, claims.UNSUSPECTED, peek_first=False)


@task(idempotency_key="{n}")
def keyed(n): ...


@task(ordering_key=lambda n: n % BATCH)
def ordered(n): ...


@task(atomic=True)
def atomic(): ...


@contextmanager
def statements(expected):
    seen = []

    def note(execute, sql, *args):
        seen.append(sql)
        return execute(sql, *args)

    with connection.execute_wrapper(note):
        yield
    assert len(seen) == expected, seen


@pytest.fixture
def ask():
    handler = RequestHandler(Options(1, 1, (), 1, burst=False))

    def send(done=(), claim=None):
        ended = [EndedAttempt(c, Outcome(c.id, c.token, Ending.SUCCEED)) for c in done]
        return handler.handle(DatabaseRequest(ended=ended, claim=claim)).claimed.admitted

    send()
    yield send
    connection.close()


def test_jobs_with_new_idempotency_keys_take_three_to_claim_and_five_to_record(ask):
    enqueue_many(keyed, [{"n": n} for n in range(BATCH)])
    with statements(3):
        held = ask(claim=CLAIM)
    with statements(5):
        ask(held)
    assert Job.objects.filter(state="succeeded").count() == BATCH


def test_ordered_jobs_take_one_to_record_and_claim_the_next(ask):
    enqueue_many(ordered, [{"n": n} for n in range(3 * BATCH)])
    held = ask(claim=CLAIM)
    with statements(1):
        assert len(ask(held, CLAIM)) == BATCH


def test_an_atomic_job_records_its_success_in_one():
    atomic.enqueue()
    (claim,) = inline.claim()
    with statements(1):
        assert inline.run(claim).is_recorded
