"""A handler says how far it has come."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from asgiref.sync import sync_to_async
from django.db import OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext

from django_deadletter import current_job, errors, get_progress, sleep, step
from django_deadletter.execution import progress as writing
from django_deadletter.models import Job, JobProgress
from django_deadletter.store import progress, retention
from django_deadletter.store.dead_letters import erasing
from django_deadletter.store.progress import Progress
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.support.flows import state_of
from tests.support.workers import wait_for, wait_until
from tests.worker import progress_tasks


def count_to(total):
    for done in range(1, total + 1):
        current_job().set_progress(done, total, f"row {done}")


def seen_by_another_connection():
    def read(job_id):
        try:
            return get_progress(job_id)
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read, current_job().id).result()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(writing, "INTERVAL", 0.05)
    monkeypatch.setattr(writing, "_SQLITE_DELAY", 0)


def test_a_call_for_every_row_writes_the_first_value_and_the_last(flow, monkeypatch):
    monkeypatch.setattr(writing, "INTERVAL", 600)

    @flow
    def parent(n):
        count_to(10_000)
        return get_progress(current_job().id).done

    result = parent.enqueue()
    assert get_progress(result.id) is None
    with CaptureQueriesContext(connection) as queries:
        (ran,) = run_jobs()
    assert sum(f"INSERT INTO {progress.TABLE}" in query["sql"] for query in queries) == 2
    assert ran.return_value == 1
    assert repr(get_progress(result.id)) == "Progress(done=10000, total=10000, note='row 10000')"


def test_a_job_that_sets_none_makes_no_query_for_it(flow):
    @flow
    def parent(n):
        pass

    parent.enqueue()
    with CaptureQueriesContext(connection) as queries:
        run_jobs()
    assert not any(progress.TABLE in query["sql"] for query in queries)


@pytest.mark.parametrize("is_atomic", [False, True])
def test_the_last_value_outlives_a_failure(flow, policy, is_atomic):
    policy(atomic=is_atomic)

    @flow
    def parent(n):
        count_to(3)
        raise errors.InvalidInput

    result = parent.enqueue()
    run_jobs()
    assert (state_of(result), get_progress(result.id).done) == ("dead", 3)


def test_it_stays_while_the_job_waits(flow):
    @flow
    def parent(n):
        step("count", lambda: count_to(3))
        sleep("rest", 60)

    result = parent.enqueue()
    run_jobs(advance=0)
    assert (state_of(result), get_progress(result.id).done) == ("waiting", 3)


def test_the_last_value_is_written_while_the_handler_is_quiet(transactional_db, flow, quick):
    @flow
    def parent(n):
        count_to(3)
        wait_until(lambda: seen_by_another_connection().done == 3, timeout=20)

    result = parent.enqueue()
    inline.run_once()
    assert state_of(result) == "succeeded"


def test_an_async_handlers_progress_is_seen_while_it_runs(transactional_db, flow, quick):
    @flow
    async def in_async(n):
        count_to(3)
        async with asyncio.timeout(20):
            while await sync_to_async(get_progress)(current_job().id) != Progress(3, 3, "row 3"):
                await asyncio.sleep(0.02)

    result = in_async.enqueue()
    inline.run_once()
    assert state_of(result) == "succeeded"


def test_an_async_handler_sets_it_inside_a_tests_transaction(flow, quick):
    @flow
    async def in_async(n):
        count_to(3)
        await asyncio.sleep(0.25)

    result = in_async.enqueue()
    run_jobs()
    assert (state_of(result), get_progress(result.id).done) == ("succeeded", 3)


@pytest.mark.postgres
def test_an_atomic_jobs_progress_is_seen_under_run_jobs(transactional_db, flow, policy, quick):
    policy(atomic=True)

    @flow
    def parent(n):
        current_job().save_checkpoint("which locks the job's row")
        count_to(3)
        wait_until(lambda: seen_by_another_connection() == Progress(3, 3, "row 3"), timeout=20)

    result = parent.enqueue()
    inline.run_once()
    assert state_of(result) == "succeeded"


def test_a_worker_shows_it_for_an_atomic_job_that_has_its_only_connection(workers):
    is_postgres = connection.vendor == "postgresql"
    result = progress_tasks.export.enqueue(is_watched=is_postgres)
    workers.start("--processes=1", "--threads=2", *["--connections=1"] * is_postgres)
    if is_postgres:
        wait_until(lambda: get_progress(result.id) == Progress(500, 1000, ""))
        assert state_of(result) == "running"
        workers.release("export")
    wait_for(result, "succeeded")
    assert get_progress(result.id) == Progress(1000, 1000, "")


def test_a_handler_can_write_while_it_reads_rows_one_by_one(transactional_db, flow, monkeypatch):
    monkeypatch.setattr(writing, "INTERVAL", 0)

    @flow
    def parent(n):
        for done, job in enumerate(Job.objects.iterator(chunk_size=1)):
            current_job().set_progress(done)
            with transaction.atomic():
                Job.objects.filter(pk=job.pk).update(priority=1)

    results = [parent.enqueue() for _ in range(3)]
    run_jobs()
    assert [(state_of(each), get_progress(each.id).done) for each in results] == [
        ("succeeded", 2)
    ] * 3


def test_an_attempt_that_has_lost_its_job_writes_nothing(flow):
    @flow
    def parent(n):
        current_job().set_progress(1)
        Job.objects.update(token=1)
        current_job().set_progress(2)

    result = parent.enqueue()
    inline.execute(inline.claim()[0])
    assert get_progress(result.id) == Progress(1, None, "")


def test_a_failed_write_costs_the_job_nothing(flow, monkeypatch):
    def refuse(*args):
        monkeypatch.undo()
        raise OperationalError("database is locked")

    @flow
    def parent(n):
        current_job().set_progress(Decimal("0.5"), 1)

    monkeypatch.setattr(progress, "write", refuse)
    result = parent.enqueue()
    run_jobs()
    assert (state_of(result), get_progress(result.id)) == ("succeeded", Progress(0.5, 1, ""))


@pytest.mark.parametrize("bad", [(None,), ("many",), (-1,), (float("nan"),), (1, float("inf"))])
def test_what_is_no_count_is_left_out_with_one_warning(flow, caplog, bad):
    @flow
    def parent(n):
        for values in (4,), bad, bad:
            current_job().set_progress(*values)

    result = parent.enqueue()
    run_jobs()
    assert (state_of(result), get_progress(result.id).done) == ("succeeded", 4)
    assert caplog.text.count("takes numbers from 0 up") == 1


def test_the_note_is_one_short_line_without_secrets(flow, policy):
    policy(secret_args=["n"])

    @flow
    def parent(n):
        current_job().set_progress(1, note=f"with {n}\n\0password=hunter22 {'x ' * 500}")

    result = parent.enqueue(n="open-sesame")
    run_jobs()
    note = get_progress(result.id).note
    assert note.startswith("with ") and len(note) == 200 and note.isprintable()
    assert "sesame" not in note and "hunter22" not in note


def test_it_is_harmless_outside_a_job_and_after_one(flow):
    kept = []

    @flow
    def parent(n):
        kept.append(current_job())

    current_job().set_progress(1, 2)
    parent.enqueue()
    run_jobs()
    kept[0].set_progress(1, 2)
    assert not JobProgress.objects.exists()


@pytest.mark.parametrize("job_id", [None, "", "abc", "0", -1, 2**63, 12345])
def test_an_id_that_no_job_has_gives_none(db, job_id):
    assert get_progress(job_id) is None


def test_it_is_pruned_with_its_job(flow):
    @flow
    def parent(n):
        count_to(1)

    old, new = parent.enqueue(), parent.enqueue()
    run_jobs()
    Job.objects.filter(pk=old.id).update(finished_at="2020-01-01T00:00Z")
    assert retention.prune_batch(retention.RULES[0]) == 1
    assert JobProgress.objects.get().pk == int(new.id)


def test_it_is_erased_with_its_job(flow):
    @flow
    def parent(n):
        count_to(1)

    result = parent.enqueue()
    run_jobs()
    assert get_progress(f" {result.id}\n") == Progress(1, 1, "row 1")
    erasing.erase(Job.objects.get())
    assert not JobProgress.objects.exists()
