"""The Tasks page and the pages that refresh themselves, with a real worker and a real browser."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections
from playwright.sync_api import expect

from django_deadletter import errors
from django_deadletter.models import CounterBatch, Job
from tests.support.letters import dead, many_dead, person, url
from tests.support.workers import wait_until
from tests.testapp import worker_tasks
from tests.worker.test_story import CHROMIUM, in_browser

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed."),
]


def meanwhile(change):
    """Use the database from a browser's steps, whose own thread Django refuses."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(change).result()
        pool.submit(connections.close_all).result()


def test_a_workers_attempts_reach_the_tasks_page_which_fits_a_phone(
    django_db_setup, live_server, workers
):
    person()
    for _ in range(3):
        worker_tasks.fails.enqueue(times=1)
    worker = workers.start()
    wait_until(lambda: Job.objects.filter(state="succeeded").count() == 3)
    wait_until(lambda: not CounterBatch.objects.exclude(added_at=None).exists())
    worker.stop()
    worker_tasks.fails.enqueue(times=1)

    def look(page, main):
        def fits():
            return page.locator("html").evaluate("html => html.scrollWidth") <= 320

        page.set_viewport_size({"width": 320, "height": 700})
        main.get_by_role("link", name="Tasks", exact=True).click()
        row = main.get_by_role("row").filter(has_text="worker_tasks.fails")
        expect(row).to_contain_text(re.compile(r"3\s.*50%\s+3 of 6.*p95.*1\s+oldest", re.DOTALL))
        expect(main.get_by_label("Refresh every")).to_be_hidden()
        assert fits()

        main.get_by_role("link", name="Last 7 days").press("Enter")
        row.get_by_role("link", name="fails").press("Enter")
        expect(main.get_by_role("heading", name="Last 7 days")).to_be_visible()
        charts = {"Attempts": r"\d done, \d failed", "Run time": "p50 .* p95", "Backlog": "up to"}
        for chart, says in charts.items():
            bars = main.get_by_role("group", name=chart, exact=True).get_by_role("img")
            expect(bars.first).to_have_accessible_name(re.compile(says))
        main.get_by_text("The charts as a table").press("Enter")
        expect(main.locator("#periods tbody")).to_be_visible()
        expect(main.get_by_role("row").filter(has_text="timeout").last).to_contain_text("default")
        assert fits()

    in_browser(live_server, look)


def test_the_overview_refreshes_without_moving_focus_or_typed_text_until_it_is_stopped(
    django_db_setup, live_server, transactional_db, script
):
    person()
    first = dead(error=errors.NotFound())
    overview = live_server.url + url("deadletter_overview")

    def watch(page, main):
        def refresh():
            """Let time pass until a refresh has been answered. Only the page's own clock moves."""
            before = len(asked)
            while len(asked) == before:
                page.clock.fast_forward(10_000)

        asked = []
        page.on("request", lambda sent: sent.resource_type == "fetch" and asked.append(sent))
        page.clock.install()
        page.goto(overview)
        box, search = main.get_by_label("Refresh every 10 seconds"), main.get_by_role("searchbox")
        count, status = main.locator("#tile-1 strong"), main.get_by_role("status")
        meanwhile(lambda: dead(error=errors.Unauthorized()))
        box.press("Space")
        expect(count).to_have_text("2")

        search.fill("order 4")
        meanwhile(lambda: dead(error=errors.InvalidInput()))
        refresh()
        expect(count).to_have_text("3")
        expect(search).to_be_focused()
        expect(search).to_have_value("order 4")

        # A larger group comes first, and the focus follows the button of its own group.
        button = main.locator(f"a.button[href*='{first.fingerprint}']")
        button.focus()
        meanwhile(lambda: many_dead(5))
        refresh()
        expect(count).to_have_text("8")
        expect(button).to_be_focused()

        page.route(overview, lambda route: route.fulfill(status=502), times=1)
        refresh()
        expect(status).to_contain_text("could not be refreshed")
        refresh()
        expect(status).to_be_empty()

        box.uncheck()
        stopped_at = len(asked)
        page.clock.run_for(60_000)
        page.reload()
        expect(box).not_to_be_checked()
        assert len(asked) == stopped_at

        box.check()
        main.get_by_role("link", name="Tasks", exact=True).click()
        expect(box).to_be_checked()
        page.context.clear_cookies()
        refresh()
        expect(status).to_contain_text("log in again")
        expect(box).not_to_be_checked()

    in_browser(live_server, watch, java_script=True)
