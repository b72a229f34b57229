"""What only a real browser shows of the actions: its redirects, its double click and its keys."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib.sessions.models import Session
from django.db import connections
from playwright.sync_api import expect

from django_deadletter import enqueue_many
from django_deadletter.models import AuditEvent, DeadLetter, Job, Key
from django_deadletter.services import pausing
from django_deadletter.services.bulk import decisions
from django_deadletter.store import submissions
from tests.support.letters import dead, person, states, url
from tests.testapp import tasks
from tests.worker.test_story import CHROMIUM, in_browser

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed."),
    pytest.mark.usefixtures("django_db_setup", "live_server", "policy", "script"),
]


def elsewhere(function):
    """Call a function in another thread: Django refuses queries in that of Playwright's loop."""

    def call():
        try:
            function()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()


def test_an_expired_login_comes_back_to_the_same_dead_letters_and_then_to_the_list(live_server):
    person()
    first, second, _third = dead(), dead(), dead()
    filtered = f"{live_server.url}{url('deadletter_changelist')}?queue=default"

    def dismiss_one_through_a_login(page, main):
        page.get_by_label("Reason").fill("Obsolete.")
        elsewhere(Session.objects.all().delete)
        page.get_by_role("button", name="Confirm the dismissal").click()
        page.get_by_label("Username").fill("operator")
        page.locator("[name=password]").fill("password")
        page.keyboard.press("Enter")
        expect(main).to_contain_text("1 dead letter matches")
        page.get_by_label("Reason").fill("Obsolete.")
        page.get_by_role("button", name="Confirm the dismissal").click()
        expect(main).to_contain_text("Dismissed 1 dead letter.")

    def steps(page, main):
        page.goto(filtered)
        page.locator(f".action-select[value='{first.pk}']").check()
        page.get_by_label("With those ticked").select_option("dismiss")
        page.get_by_role("button", name="Preview…").click()
        dismiss_one_through_a_login(page, main)
        expect(page).to_have_url(filtered)

        main.get_by_role("link", name=str(second.pk), exact=True).click()
        main.get_by_role("link", name="Dismiss…").click()
        dismiss_one_through_a_login(page, main)
        page.locator(".breadcrumbs").get_by_role("link", name="Dead letters", exact=True).click()
        expect(page).to_have_url(filtered)

    in_browser(live_server, steps)
    assert states(DeadLetter) == ["dismissed", "dismissed", "open"]


def test_a_double_click_saves_one_note_and_says_that_it_is_done(live_server, monkeypatch):
    person()
    letter = dead()
    first_is_in, both_are_in = threading.Event(), threading.Barrier(2)
    carrying_out = submissions.carrying_out

    def together(submission):
        first_is_in.set()
        both_are_in.wait(60)
        return carrying_out(submission)

    monkeypatch.setattr(submissions, "carrying_out", together)

    def steps(page, main):
        page.goto(live_server.url + url("deadletter_note", letter.pk))
        main.get_by_role("textbox").fill("I am looking into it.")
        box = main.locator("form[method=post] button.default").bounding_box()
        # The mouse, unlike a locator, does not wait for the page that a click leads to.
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        assert first_is_in.wait(60)
        page.mouse.click(box["x"] + 5, box["y"] + 5)
        expect(page.locator(".messagelist li")).to_have_class(["success"])
        expect(main.get_by_text("I am looking into it.")).to_have_count(1)

    in_browser(live_server, steps)
    assert (AuditEvent.objects.count(), both_are_in.broken) == (1, False)


def test_ticked_jobs_and_then_a_filters_matches_are_cancelled_by_keyboard(live_server):
    person()
    tasks.flows.enqueue()
    ids = enqueue_many(tasks.echo, [{}] * 4)
    filtered = f"{live_server.url}{url('job_changelist')}?task=echo"

    def confirm(page, main):
        page.get_by_label("Reason").press_sequentially("Sent by mistake.")
        page.keyboard.press("Tab")
        expect(page.get_by_role("button", name="Cancel 2 jobs")).to_be_focused()
        page.keyboard.press("Enter")
        expect(main).to_contain_text("Cancelled 2 jobs.")
        expect(page).to_have_url(filtered)

    def steps(page, main):
        page.goto(filtered)
        for job in ids[:2]:
            page.locator(f".action-select[value='{job}']").press("Space")
        page.get_by_label("With those ticked").press("c")
        page.get_by_role("button", name="Preview…").press("Enter")
        expect(main).to_contain_text("2 jobs match")
        confirm(page, main)

        main.get_by_role("link", name="Cancel those that match…").press("Enter")
        expect(main).to_contain_text(f"Job {ids[0]} has already ended.")
        confirm(page, main)

    in_browser(live_server, steps)
    assert states(Job) == ["queued", *["cancelled"] * 4]


def test_a_large_dismissal_returns_at_once_and_its_page_follows_a_worker(
    live_server, workers, monkeypatch
):
    person()
    dead(), dead(), dead()
    monkeypatch.setattr(decisions, "BATCH", 2)

    def steps(page, main):
        page.goto(f"{live_server.url}{url('deadletter_dismiss')}?scope=list")
        page.get_by_label("Reason").fill("Obsolete.")
        page.get_by_role("button", name="Confirm the dismissal").click()
        expect(main).to_contain_text("0 of 3 are done.")
        expect(main).to_contain_text("No worker is running")
        elsewhere(workers.start)
        expect(main).to_contain_text("3 of 3 are done.", timeout=60_000)

    in_browser(live_server, steps)
    assert states(DeadLetter) == ["dismissed"] * 3


def test_a_form_that_was_left_open_does_not_end_a_newer_pause(live_server):
    person()
    lead = person("lead", "supervisors")

    def pause(reason):
        pausing.pause(Key.Kind.QUEUE_PAUSE, "default", user=lead, reason=reason)

    def pause_anew():
        pausing.resume(Key.objects.get(), user=lead, reason="It is over.")
        pause("The provider is down.")

    def steps(page, main):
        page.goto(live_server.url + url("pause_changelist"))
        main.get_by_role("link", name="Resume…").click()
        expect(main).to_contain_text("A migration.")
        page.get_by_label("Reason").fill("The migration is done.")
        elsewhere(pause_anew)
        main.get_by_role("button", name="Resume").click()
        expect(main).to_contain_text("This pause has changed since you opened the form")
        expect(main).to_contain_text("The provider is down.")
        expect(page.get_by_label("Reason")).to_have_value("The migration is done.")

    pause("A migration.")
    in_browser(live_server, steps)
    assert not AuditEvent.objects.filter(actor="operator").exists()


def test_someone_who_may_not_edit_is_told_who_may_and_hands_the_dead_letter_over(live_server):
    person(), person("lead", "supervisors")
    letter = dead()

    def steps(page, main):
        assert page.goto(live_server.url + url("deadletter_edit", letter.pk)).status == 403
        expect(main).to_contain_text("Ask someone who may: lead.")
        main.get_by_role("link", name="Assign to lead…").click()
        main.locator("form[method=post] button.default").click()
        expect(page.locator(".messagelist li")).to_have_class(["success"])

    in_browser(live_server, steps)
    assert DeadLetter.objects.get().owner == "lead"
