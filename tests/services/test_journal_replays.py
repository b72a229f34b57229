"""What a replay's preview, an edit and a correction make of steps, waits and gathers."""

from datetime import timedelta

import pytest
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from django_deadletter import console, effect, errors, gather, send_event, sleep, step, wait_for
from django_deadletter.models import AuditEvent, DeadLetter, Effect, Event
from django_deadletter.services import late_events
from django_deadletter.services.settle import corrections
from django_deadletter.testing import run_jobs
from tests.support.flows import DAY, member, state_of
from tests.support.forms import form_on
from tests.support.letters import for_all, person, preview, url


@pytest.fixture
def unpaid(flow):
    """Enqueue a job with every kind of entry, and return it once its wait has expired."""

    def make(timeout=DAY):
        @flow
        def parent(n):
            step("reserve", lambda: n)
            effect("charge", lambda key: n)
            gather("bills", member.enqueue)
            sleep("nap", 1)
            return wait_for("paid", timeout=timeout)

        result = parent.enqueue()
        run_jobs(advance=2 * DAY)
        return result, DeadLetter.objects.get(job=result.id)

    return make


def replay(user):
    console.replay(console.preview(DeadLetter.objects.all(), user=user), user=user, reason="x")
    run_jobs(advance=0)


def test_an_expired_wait_is_ready_and_waits_again(unpaid, lead):
    result, letter = unpaid()
    assert console.dry_run([letter.pk], user=lead) == {}
    replay(lead)
    assert state_of(result) == "waiting"


def test_after_a_fallback_it_is_not_ready_and_no_event_is_asked_for(flow, lead):
    @flow
    def parent(n):
        try:
            wait_for("paid", timeout=0)
        except errors.WaitExpired:
            effect("refund", lambda key: None)
            raise

    parent.enqueue()
    run_jobs()
    letter, plan = DeadLetter.objects.get(), preview()
    assert (plan.verdicts[0].cause, plan.effects[0].expired) == ("not_retryable", 1)
    with pytest.raises(ValueError, match="would not wait"):
        late_events.supply(letter, "", user=lead, reason="x")


@pytest.mark.parametrize("timeout", [DAY, timezone.now() - timedelta(days=1)], ids=["span", "time"])
def test_a_person_supplies_the_event_and_a_replay_goes_on(unpaid, lead, client, timeout):
    result, letter = unpaid(timeout)
    assert "has still not come" in client.get(url("deadletter_change", letter.pk)).text
    address = url("deadletter_supply_event", letter.pk)
    form = form_on(client.get(address), address)
    assert "The value is not valid" in form.send(client, value="{by: card}").text
    assert "text in double quotes" in form.send(client, value="paid").text
    page = form.send(client, value=' {"by": "card", "password": "hunter22"}\r\n')
    assert ("has come since" in page.text, "Supply the event…" in page.text) == (True, False)
    assert (AuditEvent.objects.get().action, state_of(result)) == ("send_event", "dead")
    assert "hunter22" not in Event.objects.get().value
    replay(lead)
    result.refresh()
    assert result.return_value["by"] == "card"


def test_supplying_takes_the_permission_to_settle_and_never_replaces_the_real_event(unpaid, lead):
    letter = unpaid()[1]
    with pytest.raises(PermissionDenied):
        late_events.supply(letter, "1", user=person(), reason="x")
    send_event("paid", 2)
    with pytest.raises(ValueError, match="has come meanwhile"):
        late_events.supply(letter, "1", user=lead, reason="x")
    assert (Event.objects.get().value, AuditEvent.objects.count()) == ("2", 0)


def only_parents(user, permission):
    return {"tasks": ["tests.support.flows.parent"]}


def test_supplying_wakes_no_job_outside_the_permission(unpaid, lead, flow, settings):
    letter = unpaid()[1]

    @flow
    def member(n):
        wait_for("paid", timeout=DAY)

    member.enqueue()
    run_jobs()
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_parents"}
    with pytest.raises(ValueError, match="outside your permission"):
        late_events.supply(letter, "", user=lead, reason="x")


def test_a_preview_counts_the_whole_journal_and_doubts_none_of_it(unpaid, lead, client, deadletter):
    unpaid(), unpaid()
    shares = {(s.kind, s.done, s.waiting, s.started) for s in preview().effects}
    done = {(kind, 2, 0, 0) for kind in ("step", "effect", "gather", "sleep")}
    assert shares == done | {("event", 0, 2, 0)}
    assert "Will wait, unless it is over" in client.get(for_all("replay")).text
    text = deadletter("replay", "--all")[1]
    assert (text.count("in doubt"), "event paid: 0 done and so skipped, 2 will wait" in text) == (
        1,
        True,
    )


@pytest.mark.parametrize(
    ("before", "cause"),
    [(lambda: sleep("nap", 0), None), (lambda: step("write", int), "edited_after_effect")],
)
def test_an_edit_needs_a_choice_after_a_step_but_not_after_a_wait(flow, lead, before, cause):
    @flow
    def parent(n):
        before()
        raise errors.InvalidInput

    parent.enqueue(n=1)
    run_jobs()
    console.edit(DeadLetter.objects.get().pk, user=lead, reason="x", arguments={"n": 2})
    plan = preview()
    assert (plan.verdicts[0].cause, plan.tasks[0].risk) == (cause, "side effects unknown")


def test_only_a_missing_value_of_a_step_or_an_event_can_be_corrected(unpaid):
    letter = unpaid()[1]
    assert not corrections.correctable(letter)
    Effect.objects.update(result="")
    assert [entry.name for entry in corrections.correctable(letter)] == ["reserve", "charge"]


def test_a_gather_that_missed_a_fixed_time_goes_on_once_its_members_have_ended(flow, lead):
    deadline = timezone.now() - timedelta(days=1)

    @flow
    def parent(n):
        gather("bills", member.enqueue, timeout=deadline)

    result = parent.enqueue()
    run_jobs()
    assert state_of(result) == "dead"
    replay(lead)
    assert state_of(result) == "succeeded"
