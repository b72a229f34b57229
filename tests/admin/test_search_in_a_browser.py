"""The search and a replay on a phone, in a real browser, in Django's admin and under unfold."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from django_deadletter.models import DeadLetter, Job
from tests.support.letters import dead, person, url
from tests.support.ports import free_port
from tests.support.workers import wait_until
from tests.testapp import tasks
from tests.worker.test_story import CHROMIUM

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed."),
]

LONG_NAME = "billing.subscriptions.tasks.reconcile_all_outstanding_invoices_with_ledger"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fits(page):
    return page.evaluate(
        """[document.documentElement, ...document.querySelectorAll("#dl-console, .dl-scroll")]
            .every(box => box.scrollWidth <= box.clientWidth)"""
    )


def find_and_replay(page):
    page.goto(f"/admin/login/?next={url('overview_changelist')}")
    page.fill("[name=username]", "operator")
    page.fill("[name=password]", "password")
    page.keyboard.press("Enter")
    console = page.locator("#dl-console")

    console.get_by_role("searchbox").fill("Order-300?")
    page.keyboard.press("Enter")
    expect(console.locator("h2")).to_have_text(["order:300", "order:700:instalment:300"])
    console.get_by_role("searchbox").fill("invoice 7700")
    page.keyboard.press("Enter")
    expect(console.locator("section")).to_contain_text([LONG_NAME])
    assert fits(page)

    for model in "overview", "job", "deadletter":
        page.goto(url(f"{model}_changelist"))
        assert fits(page), model
    console.get_by_role("link", name="Replay all 3").press("Enter")
    reason = console.locator("[name=reason]")
    assert reason.evaluate("field => getComputedStyle(field).borderTopWidth") == "1px"
    reason.fill("The provider is back")
    assert fits(page)
    console.get_by_role("button", name="Continue").press("Enter")
    console.get_by_role("button", name="Yes, replay").press("Enter")
    expect(console.locator("h1")).to_contain_text("Replay")
    page.wait_for_url("**/replay/*/change/**")


@pytest.mark.parametrize("theme", [[], ["unfold"]], ids=["admin", "unfold"])
def test_an_order_is_found_and_replayed_on_a_narrow_screen(workers, script, settings, theme):
    person()
    dead(300, task=tasks.keyed)
    dead("700:instalment:300", task=tasks.keyed)
    long = dead(invoice_id=7700)
    Job.objects.filter(pk=long.job_id).update(task=LONG_NAME)
    DeadLetter.objects.filter(pk=long.pk).update(task=LONG_NAME, reason="x" * 120)

    port = free_port()
    workers.launch(
        *("runserver", "--noreload", "--insecure", f"127.0.0.1:{port}"),
        INSTALLED_APPS=[*theme, *settings.INSTALLED_APPS],
        # Unfold's own scripts do not run under a strict Content-Security-Policy.
        MIDDLEWARE=settings.MIDDLEWARE[len(theme) :],
    )

    def browse():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=CHROMIUM, args=["--disable-background-networking"]
            )
            wait_until(lambda: listens(port))
            page = browser.new_page(
                base_url=f"http://127.0.0.1:{port}", viewport={"width": 320, "height": 640}
            )
            find_and_replay(page)
            assert ("unfold/css" in page.content()) == bool(theme)

    # In a thread, because Django refuses Playwright's event loop.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(browse).result()
    assert DeadLetter.objects.filter(task=tasks.keyed.module_path, state="replaying").count() == 2
