"""Resuming a halted replay, with the dead letters that died in it."""

from datetime import timedelta

import pytest

from django_deadletter import console, errors
from django_deadletter.models import AuditEvent, DeadLetter, Job, Replay, ReplayItem
from django_deadletter.services.replay import controls
from django_deadletter.testing import run_jobs
from tests.support.letters import dead, outage, person, replay, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script")


@pytest.fixture
def halt(lead, policy):
    def make(error=None, **options):
        """Return a replay of 12, whose canary of 10 has died."""
        policy(replay_rate=float("inf"), **options)
        for _ in range(12):
            dead(cents=100)
        made = replay(person("kim")).replay
        if options.get("needs_approval"):
            console.approve(made.pk, user=lead, reason="fine")
        tasks.script[:] = [error or outage()] * 10
        run_jobs()
        made.refresh_from_db()
        assert made.state == "halted"
        return made

    return make


def finish():
    tasks.script[:] = ["ok"] * 12
    run_jobs()
    assert states(Replay)[0] == "finished"
    return states(DeadLetter).count("resolved")


@pytest.mark.parametrize("error", [outage(), errors.Unauthorized()])
@pytest.mark.parametrize(("is_ticked", "resolved"), [(True, 12), (False, 2)])
def test_the_form_offers_the_canarys_dead_letters_ticked(client, halt, error, is_ticked, resolved):
    made = halt(error)
    page = client.get(url("replay_change", made.pk))
    assert f'name="retry" value="{page.context["retry"]}" checked' in page.text
    assert "Also run the 10 dead letters" in page.text
    assert ("not retryable" in page.text) == isinstance(error, errors.Unauthorized)
    ticked = {"retry": page.context["retry"]} if is_ticked else {}
    client.post(url("replay_resume", made.pk), {"reason": "mended", **ticked})
    assert AuditEvent.objects.get(action="resume_replay").count == resolved
    assert finish() == states(ReplayItem).count("succeeded") == resolved
    assert ReplayItem.objects.count() == 12


def test_what_has_changed_since_the_form_was_shown_stays_out(client, lead, halt):
    made = halt()
    form = {"reason": "mended", "retry": client.get(url("replay_change", made.pk)).context["retry"]}
    dismissed, edited, taken = DeadLetter.objects.order_by("pk")[:3]
    console.dismiss([dismissed.pk], user=lead, reason="not wanted")
    console.edit(edited.pk, user=lead, reason="other", arguments={"cents": 5})
    console.cancel(
        replay(lead, taken, at=taken.died_at + timedelta(days=1), now=False).replay.pk, user=lead
    )
    address = url("replay_resume", made.pk)
    assert "not valid" in client.post(address, form | {"retry": "x"}, follow=True).text
    assert "it has taken back 7" in client.post(address, form, follow=True).text
    assert (finish(), states(DeadLetter)[:3]) == (9, ["dismissed", "open", "open"])


def test_an_edit_after_the_approval_cannot_run_under_it(lead, halt):
    made = halt(needs_approval=True)
    edited = DeadLetter.objects.earliest("pk")
    console.edit(edited.pk, user=lead, reason="more", arguments={"cents": 999900})
    console.resume(made.pk, user=lead, reason="mended", retry_failed=True)
    assert (finish(), states(DeadLetter)[0]) == (11, "open")


def test_one_that_may_have_done_its_work_or_is_blocked_is_not_offered(halt):
    made = halt()
    unknown, gone = DeadLetter.objects.order_by("pk").values_list("pk", flat=True)[:2]
    DeadLetter.objects.filter(pk=unknown).update(category="outcome_unknown")
    DeadLetter.objects.filter(pk=gone).update(task="shop.removed")
    offered = controls.failed(made).selection
    assert (len(offered), offered.keys() & {unknown, gone}) == (8, set())


def test_they_are_the_new_canary_and_can_be_taken_back_again(deadletter, halt):
    made = halt()
    resume = ("replays", "resume", made.pk, "--retry-failed", "--as=kim", "--reason=mended")
    assert "--retry-failed takes back 10" in deadletter("replays", "show", made.pk)[1]
    assert deadletter("replays", "cancel", *resume[2:])[0] == 2
    assert deadletter(*resume)[0] == 0
    tasks.script[:] = [outage()] * 10
    run_jobs()
    assert (states(Replay), Job.objects.filter(replays=0).count()) == (["halted"], 2)
    assert (deadletter(*resume)[0], finish()) == (0, 12)
