"""The whole story, with a real worker and a real browser that has JavaScript switched off."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright
from provider import API_KEY
from shop.models import Customer
from shop.services import sign_up

from django_deadletter.models import DeadLetter, Job, Replay
from tests.support.letters import person, states
from tests.support.workers import wait_until
from tests.testapp import worker_tasks

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# Its default of five seconds is too little for a page of 5,000 dead letters on a busy machine.
expect.set_options(timeout=60_000)


def in_browser(site, steps, java_script=False):
    """Log in and take the steps. In a thread, because Django refuses Playwright's event loop."""

    def browse():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=CHROMIUM, args=["--disable-background-networking"]
            )
            page = browser.new_page(java_script_enabled=java_script)
            page.set_default_timeout(60_000)
            said = []
            page.on("console", lambda message: said.append(message.text))
            assert page.goto(f"{site.url}/admin/").headers["content-security-policy"]
            page.get_by_label("Username").fill("operator")
            page.locator("[name=password]").fill("password")
            page.get_by_role("button", name="Log in").click()
            steps(page, page.locator("main"))
            assert not [text for text in said if "Content Security Policy" in text]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(browse).result()


# `django_db_setup` comes first. Otherwise the server takes SQLite to be in memory, and makes all
# its threads share one connection.
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed.")
def test_a_welcome_email_to_a_bad_address_is_fixed_replayed_and_sent_once(
    django_db_setup, live_server, workers, provider
):
    person(group="supervisors")
    workers.start(PROVIDER_URL=provider.url, PROVIDER_API_KEY=API_KEY)
    sign_up("alex@@example.com")
    wait_until(DeadLetter.objects.exists)
    send_id = Customer.objects.get().pk

    def fix_and_replay(page, main):
        main.get_by_role("link", name="Dead letters", exact=True).click()
        page.locator("#result_list").get_by_role("link", name="send_welcome_email").click()
        expect(main).to_contain_text("Invalid input: invalid_recipient")
        main.get_by_role("link", name="Replay…").click()
        expect(main).to_contain_text("sends an email")
        page.get_by_label("Reason").fill("Perhaps it works now.")
        page.get_by_role("button", name="Confirm the replay").click()
        expect(page.locator("[name=force]:invalid")).to_be_focused()

        main.get_by_role("link", name="Fix its arguments first…").click()
        expect(main).to_contain_text("The idempotency key is made from it.")
        expect(page.get_by_label("address")).to_have_value("a***@@example.com")
        page.get_by_label("address").fill("a***@example.com")
        page.keyboard.press("Enter")
        expect(main.locator("del")).to_contain_text("a***@@example.com")
        expect(main.locator("ins")).to_contain_text("a***@example.com")
        page.get_by_label("Reason").fill("One @ too many.")
        page.get_by_role("button", name="Save the edit").click()

        expect(main).to_contain_text("Ready: 1")
        page.get_by_label("Reason").fill("The address is fixed.")
        page.get_by_role("button", name="Confirm the replay").click()
        expect(main).to_contain_text("Replaying 1 dead letter.")

        page.locator(".breadcrumbs").get_by_role("link", name="Jobs and dead letters").click()
        main.get_by_role("link", name="Audit entries", exact=True).click()
        expect(page.locator("#result_list tbody tr")).to_have_text(
            [
                re.compile("operator.*Replayed.*The address is fixed"),
                re.compile("operator.*Edited.*One @ too many"),
            ]
        )

    in_browser(live_server, fix_and_replay)
    wait_until(lambda: Replay.objects.get().finished_at)
    job = Job.objects.get()
    assert (job.state, job.attempts, states(DeadLetter)) == ("succeeded", 2, ["resolved"])
    assert json.loads(job.payload)["kwargs"] == {"send_id": send_id, "address": "alex@example.com"}
    assert job.idempotency_key == f"welcome:{send_id}" and Customer.objects.get().welcomed
    assert provider.service.counts()["done"] == {"mail": 1}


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
