"""The whole story, with a real worker and a real browser that has JavaScript switched off."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from django_deadletter.models import DeadLetter, Replay
from tests.support.letters import person, states
from tests.support.workers import wait_for, wait_until
from tests.testapp import worker_tasks

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


def in_browser(site, steps):
    """Log in and take the steps. In a thread, because Django refuses Playwright's event loop."""

    def browse():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=CHROMIUM, args=["--disable-background-networking"]
            )
            page = browser.new_page(java_script_enabled=False)
            page.goto(f"{site.url}/admin/")
            page.get_by_label("Username").fill("operator")
            page.locator("[name=password]").fill("password")
            page.get_by_role("button", name="Log in").click()
            steps(page, page.locator("main"))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(browse).result()


# `django_db_setup` comes first. Otherwise the server takes SQLite to be in memory, and makes all
# its threads share one connection.
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed.")
def test_a_job_fails_dies_is_replayed_in_the_admin_and_succeeds_once(
    django_db_setup, live_server, workers, policy
):
    rules = {"max_attempts": 3, "side_effects": ["sends an email"]}
    policy(**rules)
    person()
    workers.start(policy=rules)
    result = worker_tasks.fails.enqueue(times=3)
    assert wait_for(result, "dead").attempts == 3

    def replay(page, main):
        main.get_by_role("link", name="Dead letters", exact=True).click()
        page.locator("#result_list").get_by_role("link", name="fails").click()
        expect(main.get_by_role("cell", name="Transient: not yet")).to_have_count(3)
        main.get_by_role("link", name="Replay…").click()
        expect(main).to_contain_text("may repeat: sends an email")
        page.get_by_label("Reason").fill("The mail provider is back.")
        page.get_by_role("button", name="Confirm the replay").click()
        expect(main).to_contain_text("Replaying 1 dead letter.")

        page.locator(".breadcrumbs").get_by_role("link", name="Jobs and dead letters").click()
        main.get_by_role("link", name="Audit log", exact=True).click()
        entries = page.locator("#result_list tbody tr")
        expect(entries).to_have_count(1)
        for text in ("operator", "Replayed", "The mail provider is back."):
            expect(entries).to_contain_text(text)

    in_browser(live_server, replay)
    wait_until(lambda: Replay.objects.get().finished_at)
    assert wait_for(result, "succeeded").attempts == len(workers.marks("fails")) == 4
    assert states(DeadLetter) == ["resolved"]


def test_a_burst_runs_all_of_a_replay_that_the_command_started_now(workers):
    person()
    for _ in range(30):
        worker_tasks.fails.enqueue(times=1)
    # More than a second's worth, so that the burst has to wait for the pace.
    rules = {"max_attempts": 1, "replay_rate": 20}
    workers.burst(policy=rules)
    assert states(DeadLetter) == ["open"] * 30

    options = ["--all", "--now", "--yes", "--as", "operator", "--reason", "it is back"]
    command = workers.launch("deadletter", "replay", *options)
    assert command.wait() == 0, command.log
    workers.burst(policy=rules)
    assert states(DeadLetter) == ["resolved"] * 30
    assert Replay.objects.get().finished_at
