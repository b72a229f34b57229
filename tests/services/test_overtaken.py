"""An ordered job that was dismissed and reopened must not overwrite newer data unnoticed."""

import pytest

from django_deadletter import console
from django_deadletter.models import DeadLetter, ReplayItem
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.support.effects import ended, replayed, verdict
from tests.support.letters import dead, url
from tests.testapp import tasks


@pytest.fixture
def reopened(settings, script, lead):
    settings.DEADLETTER = {"OVERRIDES": {tasks.flows.module_path: {"ordering_key": "{key}"}}}

    def make(key):
        letter = dead(key, task=tasks.flows)
        console.dismiss([letter.pk], user=lead, reason="not needed")
        run_jobs()
        console.reopen([letter.pk], user=lead, reason="needed after all")
        script[:] = [None] * 5
        return letter.job

    return make


def test_it_is_ready_while_no_later_job_of_its_key_has_run(reopened, lead):
    job = reopened("a")
    ended(tasks.flows.enqueue("b"))
    assert verdict(job, lead) == "ready"


def test_it_needs_a_choice_and_the_preview_names_the_later_jobs(reopened, lead, client):
    job = reopened("a")
    later = [ended(tasks.flows.enqueue(key)).pk for key in "aba"]
    page = client.get(url("deadletter_replay", job.dead_letter.pk)).text
    assert [url("job_change", pk) in page for pk in later] == [True, False, True]
    with pytest.raises(ValueError, match="Later jobs"):
        replayed(job, lead)
    assert replayed(job, lead, force=True).state == "succeeded"


def test_a_bulk_replay_runs_only_those_that_were_overtaken_before_the_choice(reopened, lead):
    chosen, surprised = reopened("a"), reopened("b")
    ended(tasks.flows.enqueue("a"))
    preview = console.preview(DeadLetter.objects.all(), user=lead)
    console.replay(preview, user=lead, reason="go", force=True)
    tasks.flows.enqueue("b")
    inline.run_once()
    run_jobs()
    states = dict(ReplayItem.objects.values_list("letter__job", "state"))
    assert states == {chosen.pk: "succeeded", surprised.pk: "blocked"}
