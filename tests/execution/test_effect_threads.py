"""An effect in another thread finds its job, or it does not run and the job fails."""

import asyncio
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import pytest

from django_deadletter import current_job, effect, errors
from django_deadletter.client import context
from django_deadletter.models import Effect
from django_deadletter.testing import assert_replay_safe
from tests.support.effects import Provider, run
from tests.support.workers import wait_until
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


def in_a_pool(work):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(work)


def in_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


def in_a_thread_pool(work):
    with ThreadPool(2) as pool:
        pool.apply(work)


def in_the_loops_executor(work):
    async def main():
        await asyncio.get_running_loop().run_in_executor(None, work)

    asyncio.run(main())


def in_a_thread_of_a_pool(work):
    in_a_pool(lambda: in_a_thread(work))


def dropping_errors(work):
    def call():
        with suppress(Exception):
            work()

    return call


@pytest.mark.parametrize("database", ["db", "transactional_db"])
@pytest.mark.parametrize(
    "way", [in_a_pool, in_a_thread, in_a_thread_pool, in_the_loops_executor, in_a_thread_of_a_pool]
)
def test_an_effect_in_a_thread_is_recorded_and_not_repeated(request, database, way):
    request.getfixturevalue(database)
    pay = Provider("paid")

    def handler():
        way(lambda: effect("payout", pay))
        if current_job().attempt < 3:
            raise errors.Transient

    job = run(handler)
    assert (job.state, job.attempts, len(pay.keys)) == ("succeeded", 3, 1)
    assert list(Effect.objects.values_list("job_id", "state")) == [(job.pk, "done")]


def test_a_pool_that_outlives_its_jobs_gives_each_effect_the_right_one():
    with ThreadPoolExecutor(1) as pool:
        jobs = [run(lambda: pool.submit(effect, "payout", Provider(1)).result()) for _ in "12"]
    assert list(Effect.objects.order_by("pk").values_list("job_id")) == [(j.pk,) for j in jobs]


def test_effects_that_run_side_by_side_are_no_doubt_to_each_other():
    all_running = threading.Barrier(4, timeout=30)

    def handler():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: effect(f"pay:{n}", lambda key: all_running.wait()), range(4)))

    assert run(handler).state == "succeeded"
    assert Effect.objects.filter(state="done").count() == 4


def test_an_attempt_waits_for_an_effect_that_still_runs():
    began = threading.Event()

    def slow(key):
        began.set()
        wait_until(lambda: returned)

    def handler():
        pool.submit(effect, "payout", slow)
        began.wait()
        returned.append(True)

    returned = []
    with ThreadPoolExecutor(1) as pool:
        assert run(handler).state == "succeeded"
    assert Effect.objects.get().state == "done"


def test_a_doubt_that_a_thread_drops_still_stops_the_job():
    job = run(lambda: in_a_pool(lambda: effect("payout", Provider(TimeoutError()))))
    assert job.dead_letter.category == "effect_in_doubt"


def test_a_bare_thread_is_refused_where_several_jobs_share_a_process(monkeypatch):
    monkeypatch.setitem(os.environ, context.SLOTS_VARIABLE, "4")
    pay = Provider("paid")
    job = run(lambda: in_a_thread(dropping_errors(lambda: effect("payout", pay))))
    assert (job.attempts, pay.keys) == (1, [])
    assert "ThreadPoolExecutor" in job.dead_letter.last_error.message
    assert run(lambda: in_a_pool(lambda: effect("payout", pay))).state == "succeeded"


@pytest.mark.parametrize("daemon", [True, False])
def test_work_handed_to_an_earlier_jobs_thread_fails_its_job(daemon):
    work, pay = queue.Queue(), Provider("paid")

    def serve():
        while item := work.get():
            item()
            work.task_done()

    def hand_over():
        work.put(dropping_errors(lambda: effect("payout", pay)))
        work.join()

    server = threading.Thread(target=serve, daemon=daemon)
    run(server.start)
    job = run(hand_over)
    work.put(None)
    assert (job.dead_letter.reason, pay.keys) == ("effect without a job", [])


def test_a_callback_in_a_shared_pool_has_the_job_that_added_it():
    def handler():
        go, called = threading.Event(), threading.Event()
        future = pool.submit(go.wait)
        future.add_done_callback(lambda _: (effect("payout", Provider(1)), called.set()))
        go.set()
        called.wait(30)

    with ThreadPoolExecutor(1) as pool:
        jobs = [run(handler).pk for _ in "12"]
    assert list(Effect.objects.order_by("pk").values_list("job_id", flat=True)) == jobs


@pytest.mark.parametrize(("way", "attempts"), [("thread", 2), ("pool", 1)])
def test_an_effect_that_comes_after_its_job_never_gets_the_next_one(way, attempts, caplog):
    go, tried, pay = threading.Event(), threading.Event(), Provider("paid")

    def late():
        go.wait()
        dropping_errors(lambda: effect("payout", pay))()
        tried.set()

    def leave_behind():
        pool.submit(late) if way == "pool" else threading.Thread(target=late).start()

    with ThreadPoolExecutor(1) as pool:
        run(leave_behind)
        second = run(lambda: go.set() or tried.wait())
    assert (second.state, second.attempts, pay.keys) == ("succeeded", attempts, [])
    assert "so it did not run" in caplog.text


def test_a_process_that_a_worker_started_runs_no_effect(monkeypatch):
    monkeypatch.setitem(os.environ, context.SLOTS_VARIABLE, "1")
    with pytest.raises(RuntimeError, match="cannot be known"):
        effect("payout", pay := Provider("paid"))
    assert pay.keys == []


def test_assert_replay_safe_follows_effects_into_threads(script):
    paid = []
    script += [lambda: in_a_pool(lambda: effect("payout", paid.append))] * 20
    assert_replay_safe(tasks.scripted, observe=lambda: len(paid))
    script[:] = [lambda: in_a_pool(lambda: effect("payout", paid.append, repeat_within=60))] * 20
    with pytest.raises(AssertionError, match="inside the effect 'payout'"):
        assert_replay_safe(tasks.scripted, observe=lambda: len(paid))
