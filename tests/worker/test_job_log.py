"""A job's log and its lineage, with real workers on Django's default LOGGING."""

import os
import signal

import pytest
import requests
from django.http import HttpResponse
from django.urls import path
from playwright.sync_api import expect

from django_deadletter.models import Attempt
from tests import urls
from tests.support.letters import person
from tests.support.workers import job_of
from tests.worker import logging_tasks
from tests.worker.test_story import CHROMIUM, in_browser


def check_out(request, order):
    return HttpResponse(logging_tasks.check_out.enqueue(order).id)


urlpatterns = [*urls.urlpatterns, path("orders/<int:order>/check-out/", check_out)]


def logged(result):
    attempt = Attempt.objects.get(job=result.id)
    return attempt.category, [line.message for line in attempt.log_lines]


def test_a_crash_and_a_time_out_keep_their_lines_without_any_secret(workers):
    crash, hang = (
        logging_tasks.ends.enqueue(how, logging_tasks.PHRASE) for how in ("crash", "hang")
    )
    worker = workers.burst()

    lines = ["Sending [redacted] with password=[redacted]", "It answered [redacted]"]
    assert (logged(crash), logged(hang)) == (("worker_lost", lines), ("timeout", lines))
    stack = Attempt.objects.get(job=hang.id).traceback
    assert "in __str__\n" in stack and "in ends" in stack and "log_capture" not in stack
    # As without a job, the warning is printed and the other line is not.
    assert f"WARNING Job {crash.id}, attempt 1: Sending" in worker.log
    assert "It answered" not in worker.log


def test_jobs_in_one_process_each_get_their_own_lines(workers):
    kinds = [logging_tasks.in_company, logging_tasks.async_in_company] * 4
    results = {f"job {n}": task.enqueue(f"job {n}") for n, task in enumerate(kinds)}
    workers.burst("--processes", 1, "--threads", 4)
    for name, result in results.items():
        assert logged(result) == ("unexpected", [f"{name} in its slot", f"{name} in a pool"])


def test_jobs_that_are_killed_together_each_keep_their_own_lines(workers):
    results = {name: logging_tasks.shares_a_crash.enqueue(name) for name in ("one", "two")}
    silent = logging_tasks.worker_tasks.held.enqueue("crash")
    turns = [logging_tasks.in_turn.using(priority=1).enqueue(number) for number in range(6)]
    worker = workers.start("--burst", "--processes", 1, "--threads", 3)
    (pid,) = {mark["pid"] for mark in workers.wait_for_marks("crash", 3)}
    os.kill(pid, signal.SIGKILL)
    workers.release("crash")
    assert worker.wait() == 0

    for name, result in results.items():
        assert logged(result) == ("worker_lost", [f"{name} has begun"])
        assert (job_of(result).state, job_of(result).log) == ("succeeded", None)
    assert logged(silent) == ("worker_lost", [])
    kept = [[line.message for line in job_of(turn).log_lines] for turn in turns]
    assert kept == [[f"Turn {number}"] for number in range(6)]


@pytest.mark.postgres
@pytest.mark.urls(__name__)
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed.")
def test_a_request_id_leads_to_its_job_and_on_to_the_log_of_a_dead_child(
    django_db_setup, live_server, workers
):
    person()
    address = f"{live_server.url}/orders/7/check-out/?token=zq"
    parent = requests.get(address, headers={"X-Request-ID": "f3a9-77c1"}).text
    workers.burst()

    def follow(page, main):
        main.get_by_role("link", name="Dead letters", exact=True).click()
        page.get_by_role("searchbox").first.fill("f3a9-77c1")
        page.keyboard.press("Enter")
        main.locator(f'a[href$="/job/{parent}/change/"]').first.click()

        expect(page.locator("#enqueuer")).to_contain_text("GET /orders/<int:order>/check-out/")
        expect(page.locator(".dl-log")).to_contain_text("Order 7 has 12 parcels")
        expect(page.locator("#children")).to_contain_text("Dead: 1 · Succeeded: 11")
        page.locator("#children").get_by_role("link").first.click()
        expect(page.locator(".dl-log")).to_contain_text("Booking <b>parcel 11</b>")
        page.locator("#enqueuer").get_by_role("link", name=f"Job {parent}").click()
        page.get_by_role("link", name="List them all").click()
        expect(page.locator("#result_list tbody tr")).to_have_count(12)

    in_browser(live_server, follow)
