"""What pages, commands, metrics and alerts say about journals and waiting jobs."""

import json
import re
from datetime import timedelta

import pytest
from django.db.models import F
from django.utils.html import strip_tags

from django_deadletter import (
    console,
    current_job,
    effect,
    enqueue_many,
    errors,
    gather,
    send_event,
    sleep,
    step,
    wait_for,
)
from django_deadletter.models import DeadLetter, Effect, Job, Tag
from django_deadletter.monitoring import health
from django_deadletter.monitoring.inspection import next_steps
from django_deadletter.services import dismissing
from django_deadletter.testing import clock, run_jobs
from tests.support import inline, letters, undos
from tests.support.cancelling import cancel
from tests.support.flows import DAY, member
from tests.support.letters import url
from tests.support.metrics import scrape
from tests.support.outages import numbered


def words(response):
    assert response.status_code == 200
    return " ".join(strip_tags(response.content.decode().replace("<", " <")).split())


def next_step(result):
    return next_steps.for_job(Job.objects.get(pk=result.id))


def dismiss_all():
    dismissing.dismiss(letters.preview().selection, user=letters.person("sam"), reason="x")


def sees_mine(user, action):
    return {"tags": ["mine"]}


@pytest.fixture
def order(flow):
    """A job that has a step and an effect behind it, and waits for an event."""

    @flow
    def keyed(n):
        step("reserve", lambda: {"password": "hunter22"})
        effect("charge", lambda key: "ch_1")
        wait_for("paid:<b>100%s</b>", timeout=DAY, name="payment")
        sleep("cool off", 3600)

    result = keyed.enqueue(order=7)
    run_jobs(advance=0)
    return result


@pytest.fixture
def batch(flow):
    """Start a parent of five members: two succeed, one skips and two die."""

    @flow
    def member(n):
        if n >= 2:
            raise errors.Skip("no need") if n == 2 else errors.InvalidInput

    def start(**options):
        @flow
        def parent(n):
            gather("bills", lambda: enqueue_many(member, numbered(5)), **options)

        result = parent.enqueue()
        run_jobs()
        return result

    return start


def test_a_jobs_page_has_one_timeline_with_what_it_waits_for(client, lead, order):
    response = client.get(url("job_change", order.id))
    assert re.search(
        "reserve Step Done .* charge Effect Done .*ch_1.* payment Event paid:.* Waiting Until 2",
        words(response),
    )
    assert re.search("It waits for the event “paid:.*100%s.* expires at 2", words(response))
    assert "Last started" in words(response)
    assert b"<b>" not in response.content and b"hunter22" not in response.content

    send_event("paid:<b>100%s</b>", {"by": "card"})
    run_jobs(advance=0)
    page = words(client.get(url("job_change", order.id)))
    assert re.search("payment Event .* Done .* Ended .*card.* cool off Sleep Waiting Until", page)
    assert "It sleeps in “cool off” until" in page

    cancel(int(order.id), "x")
    assert "cool off Sleep Not waited for" in words(client.get(url("job_change", order.id)))


def test_a_dead_letters_page_commands_and_export_have_the_journal(client, lead, order, deadletter):
    run_jobs(advance=2 * DAY)
    letter = DeadLetter.objects.get()
    page = words(client.get(url("deadletter_change", letter.pk)))
    assert re.search("reserve Step Done, so a replay skips it .* payment Event .* Expired", page)
    assert re.search(r"event +payment +Expired .* event paid:", deadletter("show", letter.pk)[1])

    shown = deadletter("show", letter.pk, "--json")[1]
    exported = json.loads(deadletter("export", "--format=jsonl")[1])
    for record in shown, exported:
        assert [(row["kind"], row["name"], row["state"]) for row in record["journal"]] == [
            ("step", "reserve", "done"),
            ("effect", "charge", "done"),
            ("event", "payment", "expired"),
        ]
    assert [row["name"] for row in shown["effects"]] == ["charge"]
    assert "hunter22" not in f"{shown} {exported}"


def test_a_gather_has_a_bar_and_leads_to_its_dead_members(client, lead, batch, deadletter):
    result = batch()
    first, second = DeadLetter.objects.order_by("pk")
    member.enqueue(9)
    run_jobs()
    response = client.get(url("job_change", result.id))
    assert "2 succeeded · 1 skipped · 2 with an open dead letter" in words(response)
    assert f"Dead letter {first.pk} · Dead letter {second.pk} · List" in words(response)
    assert b'class="dl-part-dead" x="3" width="2"' in response.content
    assert "Members with open dead letters hold it" in next_step(result)
    assert f"dead letters {first.pk} {second.pk}" in deadletter("jobs", "show", result.id)[1]

    of_gather = {"gather": Effect.objects.get().pk}
    for name, count in ("deadletter", 2), ("job", 5):
        assert client.get(url(f"{name}_changelist"), of_gather).context["cl"].result_count == count
    for page in url("deadletter_change", first.pk), url("job_change", first.job_id):
        assert f"Member of The gather “bills” of Job {result.id}" in words(client.get(page))

    letters.replay(lead, first, force=True)
    page = words(client.get(url("job_change", result.id)))
    assert "1 with an open dead letter · 1 still to end" in page
    inline.run_once()
    dismiss_all()
    run_jobs()
    assert "2 succeeded · 1 skipped · 2 failed" in words(client.get(url("job_change", result.id)))


def test_a_viewer_learns_nothing_of_members_or_parents_that_are_hidden(
    client, lead, batch, settings
):
    result = batch()
    mine, other = DeadLetter.objects.order_by("pk")
    settings.DEADLETTER = {"ACCESS": f"{__name__}.sees_mine"}
    Tag.objects.create(job_id=mine.job_id, name="mine")
    assert "bills" not in words(client.get(url("job_change", mine.job_id)))

    Tag.objects.create(job_id=result.id, name="mine")
    page = words(client.get(url("job_change", result.id)))
    assert "1 with an open dead letter Only the members that you may see" in page
    assert f"Dead letter {mine.pk}" in page and f"Dead letter {other.pk}" not in page
    assert "succeeded" not in page


def test_parents_that_wait_for_a_person_raise_one_alert(batch, new_alerts):
    def alerts(**options):
        return [each for each in new_alerts(**options) if each.kind == "waiting_for_person"]

    first, _second = batch(), batch()
    (alert,) = alerts()
    assert (alert.count, alert.task) == (2, "tests.support.flows.parent")
    assert alert.link == url("job_change", first.id)
    assert (alerts(), scrape()["waiting_for_person", "default"]) == ([], 2)
    assert len(alerts(quiet_is_over=True)) == 1
    dismiss_all()
    assert (alerts(quiet_is_over=True), scrape()["waiting_for_person", "default"]) == ([], 0)


def test_a_gather_that_accepts_dead_members_waits_for_no_person(flow):
    @flow
    def member(n):
        if n:
            wait_for("later", timeout=DAY)
        raise errors.InvalidInput

    @flow
    def parent(n):
        gather("bills", lambda: enqueue_many(member, numbered(2)), accept_dead=True, timeout=DAY)

    result = parent.enqueue()
    run_jobs()
    assert DeadLetter.objects.count() == 1 and scrape()["waiting_for_person", "default"] == 0
    assert re.fullmatch(
        r"It waits for the members .* to end\. The wait expires .*", next_step(result)
    )


def test_undone_effects_link_to_undo_jobs_which_say_what_they_wait_for(
    client, lead, flow, new_alerts
):
    letter = undos.half_done()
    console.undo([letter.pk], user=lead, reason="it cannot ship")
    first, second, third = Job.objects.exclude(pk=letter.job_id).order_by("pk")
    page = words(client.get(url("job_change", second.pk)))
    assert "It waits for the undo job before it" in page and f"waits for: Job {first.pk}" in page

    inline.run_once()
    undos.BROKEN.add("release")
    try:
        run_jobs()
    finally:
        undos.BROKEN.clear()
    assert "is dead, so it waits for a person" in next_step(third)
    assert ("waiting_for_person", third.pk) in [(each.kind, each.job_id) for each in new_alerts()]
    page = words(client.get(url("deadletter_change", letter.pk)))
    assert f"Undone Undo: Job {first.pk} (succeeded)" in page
    assert f"an undo was asked for Undo: Job {second.pk} (dead)" in page
    assert "a replay skips it" not in page and "If it runs again" not in page


def test_waiting_jobs_are_counted_and_are_no_backlog(client, lead, order, deadletter):
    assert scrape()["jobs", "default", "waiting"] == 1
    assert "Waiting 1 " in words(client.get(url("deadletter_overview")))
    assert "0 and 1 waiting" in words(client.get(url("taskactivity_changelist")))
    listed = deadletter("jobs", "--state=waiting", "--json")[1]["jobs"]
    assert [job["next_step"][:22] for job in listed] == ["It waits for the event"]


def test_a_wait_is_a_stall_only_once_its_time_has_passed_unnoticed(order, batch):
    batch()
    Job.objects.update(state_changed_at=F("state_changed_at") - timedelta(days=1))
    clock.pass_time(DAY - 60)
    assert health.stalled_queues() == []
    clock.pass_time(3600)
    assert [(each.cause, each.jobs) for each in health.stalled_queues()] == [("no_worker", 1)]


def test_a_search_names_each_entrys_kind(client, lead, order):
    page = words(client.get(url("deadletter_search"), {"q": "order:7"}))
    assert re.search("Step reserve .* Effect charge .* Event payment", page)
    assert (page.count("Provider key"), page.count("Ended")) == (1, 2)
    assert "reserve" not in words(client.get(url("deadletter_search"), {"q": "?"}))


def test_progress_is_shown_on_the_jobs_page_and_by_the_command(client, lead, flow, deadletter):
    @flow
    def parent(n):
        current_job().set_progress(1250, n or None, "<i>rows</i>")

    result, endless = parent.enqueue(5000), parent.enqueue()
    run_jobs()
    response = client.get(url("job_change", result.id))
    assert "1,250 of 5,000 done (25%) · &lt;i&gt;rows" in words(response)
    assert b'width="25%"' in response.content
    assert "1,250 done ·" in words(client.get(url("job_change", endless.id)))
    assert "[##........] 1,250 / 5,000 " in deadletter("jobs", "--state=all")[1]
    assert "5,000: <i>rows</i>" in deadletter("jobs", "show", result.id)[1]
    shown = deadletter("jobs", "show", endless.id, "--json")[1]["progress"]
    assert shown == {"done": 1250, "total": None, "note": "<i>rows</i>"}
