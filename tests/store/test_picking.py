"""Which jobs a claim takes: queues and fair keys in turns, and from bookmarks."""

import json
from collections import Counter

import psycopg
import pytest
from django.db import connection

from django_deadletter import enqueue_many
from django_deadletter.models import Job
from django_deadletter.store import claims, db
from django_deadletter.store.picking import bookmarks
from django_deadletter.store.picking.picker import Picker
from django_deadletter.testing import run_jobs
from tests.support.clock import work_for
from tests.support.outages import notify, numbered, sync

pytestmark = pytest.mark.usefixtures("outside")


@pytest.fixture
def fair(declare):
    declare(POLICY={"fair_key": lambda n, tenant: tenant or None})


def taken(picker, limit, times=1, queues=()):
    """The tenants of the jobs that so many claims take, in order."""
    batches = [claims.take("w", queues, limit, range(2), picker)[0] for _ in range(times)]
    payloads = [json.loads(claim.payload) for batch in batches for claim in batch]
    return "".join(payload["kwargs"].get("tenant") or "-" for payload in payloads)


def enqueue(tenants, task=sync):
    enqueue_many(task, [{"tenant": tenant.strip("-")} for tenant in tenants])


@pytest.mark.parametrize("limit", [1, 2, 7, 100])
def test_keys_take_turns_and_no_claim_is_short_while_any_has_work(fair, limit):
    enqueue("a" * 20 + "b" * 10 + "c" * 2)
    order = taken(Picker(for_worker=True), limit, times=-(-32 // limit))
    assert len(order) == 32
    assert (Counter(order[:6]), Counter(order[6:22])) == (
        dict.fromkeys("abc", 2),
        dict.fromkeys("ab", 8),
    )


def test_each_keys_jobs_keep_their_order_also_in_run_jobs(fair):
    enqueue_many(sync, numbered(5, tenant="a") + numbered(2, 10, tenant="b"))
    order = [result.kwargs["n"] for result in run_jobs()]
    assert order in ([0, 10, 1, 11, 2, 3, 4], [10, 0, 11, 1, 2, 3, 4])


def test_priority_comes_before_turns(fair):
    enqueue("bb"), enqueue("aaaa", sync.using(priority=5)), enqueue("c", sync.using(priority=-5))
    assert taken(Picker(for_worker=True), 3, times=3) == "aaaabbc"


def test_a_tenant_has_one_turn_for_all_its_tasks_and_other_jobs_keep_their_places(fair):
    enqueue("-aa-"), enqueue("aa", notify), enqueue("bb")
    assert taken(Picker(for_worker=True), 6) in ("-ab-ab", "-ba-ba")


@pytest.mark.parametrize("limit", [{"concurrency_limit": 1}, {"rate_limit": "3/s"}])
def test_keys_take_turns_behind_a_services_limit_too(declare, outside, limit):
    declare(SERVICES={"crm": limit}, sync={"uses": ["crm"], "fair_key": "{tenant}"})
    enqueue_many(sync, numbered(30, tenant="a") + numbered(3, 100, tenant="b"))
    work_for(60)
    assert (len(outside.calls), outside.calls.index(102) < 7) == (33, True)


@pytest.mark.parametrize("limit", [1, 3, 8])
@pytest.mark.parametrize("queues", [(), ("default", "mail")])
def test_queues_take_turns_whatever_their_priorities(limit, queues):
    enqueue("a" * 20, sync.using(priority=9)), enqueue("bbbb", sync.using(queue_name="mail"))
    assert taken(Picker(for_worker=True), limit, 8, queues)[:10] == "ababababaa"[: limit * 8]


def test_run_jobs_compares_all_queues_by_priority():
    enqueue("b", sync.using(queue_name="mail")), enqueue("aa", sync.using(priority=9))
    assert [result.kwargs["tenant"] for result in run_jobs()] == ["a", "a", "b"]


@pytest.mark.postgres
def test_a_job_that_another_worker_has_locked_leaves_no_place_empty(transactional_db, fair):
    enqueue("aaab")
    with psycopg.connect(**connection.get_connection_params()) as other:
        other.execute(f"SELECT 1 FROM {db.JOB} ORDER BY id DESC LIMIT 1 FOR UPDATE")
        assert taken(Picker(for_worker=True), 1, times=4) == "aaa"


@pytest.mark.postgres
def test_behind_an_old_snapshot_most_claims_skip_the_jobs_that_have_gone(
    transactional_db, monkeypatch
):
    clock = [0.0]
    monkeypatch.setattr(bookmarks, "_MANY", 500)
    monkeypatch.setattr(bookmarks, "_JOBS_PER_COUNT", 0)
    monkeypatch.setattr(bookmarks, "time", type("Time", (), {"monotonic": lambda: clock[0]}))
    picker = Picker(for_worker=True)

    def entries_read():
        count = f"SELECT pg_stat_get_xact_tuples_returned('{db.QUEUED_INDEX}'::regclass)"
        with db.transaction():
            db.query("SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off")
            before = db.query(count)[0][0]
            return taken(picker, 1), db.query(count)[0][0] - before

    with psycopg.connect(**connection.get_connection_params()) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute(f"SELECT count(*) FROM {db.JOB}")
        enqueue("a" * 1000 + "bbbbb")
        first = Job.objects.order_by("pk")[999].pk
        Job.objects.filter(pk__lte=first).update(state="scheduled")
        assert entries_read()[1] > 1000

        enqueue("c", sync.using(priority=9))
        assert [entries_read() for _ in "12"] == [("b", pytest.approx(3, abs=2))] * 2
        clock[0] += 1
        assert entries_read()[0] == "c"

    clock[0] += 1
    assert (taken(picker, 2), picker.bookmarks.are_in_use) == ("bb", False)
