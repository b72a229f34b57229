"""From 5,000 dead letters to none, with real workers and a real browser."""

import pytest
from playwright.sync_api import expect

from django_deadletter import enqueue_many
from django_deadletter.models import DeadLetter, Job, Replay
from tests.support import inline
from tests.support.letters import person, states, url
from tests.testapp import worker_tasks
from tests.worker.test_story import CHROMIUM, in_browser


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed.")
def test_an_operator_clears_an_outage_in_a_few_clicks_and_too_early_the_canary_halts_it(
    django_db_setup, live_server, workers, settings
):
    settings.DEADLETTER = {"BULK_REPLAY_DELAY": 0}
    person()
    enqueue_many(worker_tasks.needs_the_provider, [{}] * 5000)
    workers.burst(policy={"max_attempts": 1})
    assert DeadLetter.objects.filter(state="open").count() == 5000
    # Retries are far off, so only first attempts can halt it.
    rules = {"replay_rate": 100_000, "backoff": [600]}

    def replay_the_group(page, main, count=5000):
        """Four clicks and one typed reason."""
        page.goto(live_server.url + url("deadletter_overview"))
        main.get_by_role("link", name="Replay…").click()
        expect(main).to_contain_text(f"{count} dead letters match")
        page.get_by_label("Reason").fill("The provider says that it is back.")
        page.get_by_role("button", name="Continue…").click()
        expect(main).to_contain_text("worker_tasks.needs_the_provider")
        expect(main).to_contain_text("may repeat: sends an email")
        page.get_by_role("button", name=f"Yes, replay {count} dead letters").click()
        expect(main).to_contain_text(f"0 of {count:,} are done")
        main.get_by_role("link", name="Stop refreshing this page").click()

    def too_early(page, main):
        replay_the_group(page, main)
        workers.burst(policy=rules)
        page.reload()
        expect(main).to_contain_text("failed their first attempt")
        expect(main).to_contain_text("the provider is down")

    in_browser(live_server, too_early)
    assert (states(Replay), Job.objects.filter(replays__gt=0).count()) == (["halted"], 10)

    def when_it_is_back(page, main):
        page.goto(live_server.url + url("replay_change", halted.pk))
        page.get_by_role("button", name="Cancel the replay").click()
        expect(main).to_contain_text("0 of 4,990 are done")
        # Its reload would abort the browser's way to the next page.
        main.get_by_role("link", name="Stop refreshing this page").click()
        workers.burst(policy=rules)
        replay_the_group(page, main, 4990)
        workers.burst(policy=rules)
        page.reload()
        expect(main).to_contain_text("4990 of 4990 succeeded")

    halted = Replay.objects.get()
    workers.release("provider")
    inline.skip_waits()
    in_browser(live_server, when_it_is_back)
    assert DeadLetter.objects.filter(state="resolved").count() == 5000
