"""Start times, approving, pausing and cancelling, in the admin, a command and Python."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from django_deadletter import console, errors
from django_deadletter.models import AuditEvent, DeadLetter, Job, Replay, ReplayItem
from django_deadletter.services.replay import driver
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.support.letters import dead, many_dead, outage, person, replay, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

YES = ("--yes", "--as", "operator", "--reason", "it is back")


@pytest.fixture
def operator(db):
    return person()


def only_keyed(user, permission):
    return None if permission == "view" else {"tasks": ["tests.testapp.tasks.keyed"]}


def log():
    return list(AuditEvent.objects.order_by("pk").values_list("action", "actor", "count"))


def test_a_paused_replay_releases_nothing_until_it_is_resumed(operator):
    many_dead(2)
    made = replay(operator).replay
    console.pause(made.pk, user=operator)
    assert (driver.has_work(()), driver.drive(), run_jobs()) == (False, 0, [])
    with pytest.raises(ValueError, match="Give a reason"):
        console.resume(made.pk, user=operator, reason="")
    console.resume(made.pk, user=operator, reason="false alarm")
    assert driver.drive() == 2
    assert [entry[0] for entry in log()] == ["replay", "pause_replay", "resume_replay"]


def test_cancelling_opens_the_unreleased_again_and_lets_the_released_end(operator, script):
    many_dead(12)
    made = replay(operator).replay
    driver.drive()
    console.cancel(made.pk, user=operator)
    assert states(DeadLetter) == ["replaying"] * 10 + ["open"] * 2
    assert log()[-1] == ("cancel_replay", "operator", 2)
    script[:] = ["ok"] * 12
    run_jobs()
    status = console.status(made.pk, user=operator)
    assert (status["state"], status["succeeded"], status["cancelled"]) == ("cancelled", 10, 2)
    assert Replay.objects.get().finished_at
    assert len(replay(operator).done) == 2


@pytest.mark.parametrize("count", [1, 2])
def test_a_replay_that_needs_approval_waits_for_someone_else(policy, count):
    policy(needs_approval=True)
    many_dead(count)
    root = User.objects.create_superuser("root")
    made = replay(root).replay
    assert (made.state, driver.has_work(()), run_jobs()) == ("awaiting_approval", False, [])

    root.username = "renamed"
    for user in (root, person()):
        with pytest.raises(PermissionDenied):
            console.approve(made.pk, user=user, reason="fine")
    for way_round in (console.pause, console.resume):
        with pytest.raises(ValueError, match="Awaiting approval"):
            way_round(made.pk, user=root, reason="fine")

    console.approve(made.pk, user=person("lead", "supervisors"), reason="fine")
    assert (driver.drive(), log()[-1]) == (count, ("approve", "lead", count))


def test_the_approver_sees_the_same_risk_and_may_decline(client, operator, policy):
    policy(needs_approval=True, side_effects=["charges a card"])
    dead(error=errors.NotFound())
    made = replay(operator, force=True).replay
    client.force_login(operator)
    assert url("replay_approve", made.pk) not in client.get(url("replay_change", made.pk)).text

    client.force_login(person("lead", "viewers", ["approve_deadletter"]))
    page = client.get(url("replay_change", made.pk)).text
    for text in ("may repeat: charges a card", "not retryable", url("replay_approve", made.pk)):
        assert text in page
    assert "Give a reason" in client.post(url("replay_approve", made.pk), follow=True).text
    client.post(url("replay_cancel", made.pk))
    assert (states(Replay), states(DeadLetter)) == (["cancelled"], ["open"])


@pytest.mark.parametrize("name", ["pause", "resume", "cancel", "approve"])
def test_neither_a_viewer_nor_a_get_controls_a_replay(client, operator, name):
    many_dead(2)
    target = url(f"replay_{name}", replay(operator).replay.pk)
    client.force_login(operator)
    page = client.get(target, follow=True)
    client.force_login(person("viewer", "viewers"))
    assert target not in client.get(page.request["PATH_INFO"]).text
    assert client.post(target, {"reason": "because"}).status_code == 403
    assert (states(Replay), len(log())) == (["running"], 1)


def test_a_halted_replays_page_says_why_and_resumes_it(client, operator, script):
    many_dead(11)
    made = replay(operator).replay
    driver.drive()
    script[:] = [errors.Transient("still <down>")] * 10
    inline.run_once()
    driver.drive()
    client.force_login(operator)
    page = client.get(url("replay_change", made.pk)).text
    assert "10 of the last 10 jobs failed their first attempt." in page
    assert (page.count("still &lt;down&gt;"), "http-equiv" in page) == (10, False)
    page = client.post(url("replay_resume", made.pk), {"reason": "mended"}, follow=True).text
    assert (states(Replay), "mended" in page, "http-equiv" in page) == (["running"], True, True)


def test_what_the_access_hook_keeps_from_someone_is_blocked_and_the_rest_runs(operator, settings):
    other, *own = dead(), dead(1, task=tasks.keyed), dead(2, task=tasks.keyed)
    foreign = replay(operator, dead(), dead()).replay
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_keyed"}
    preview = console.preview(DeadLetter.objects.filter(state="open"), user=operator)
    assert (preview.ready, preview.blocked) == ([x.pk for x in own], {other.pk: "not_permitted"})
    console.cancel(console.replay(preview, user=operator, reason="mine"), user=operator)
    with pytest.raises(PermissionDenied):
        console.cancel(foreign.pk, user=operator)
    assert console.dismiss([other.pk, own[0].pk], user=operator, reason="old") == [own[0].pk]


def test_python_refuses_a_preview_that_has_gone_stale(operator):
    many_dead(3)
    preview = console.preview(DeadLetter.objects.order_by("-pk")[:3], user=operator)
    console.dismiss(preview.ready[:1], user=operator, reason="old")
    with pytest.raises(ValueError, match="things have changed"):
        console.replay(preview, user=operator, reason="it is back")
    assert not Replay.objects.exists()


def test_python_takes_no_other_models_ids_for_dead_letters(operator):
    with pytest.raises(TypeError):
        console.preview(Job.objects.all(), user=operator)


@pytest.mark.parametrize("use_tz", [True, False])
def test_even_one_dead_letter_can_wait_for_a_time(deadletter, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Tokyo"
    at = (timezone.now() + timedelta(hours=2)).replace(microsecond=0)
    local = timezone.make_naive(at) if use_tz else at
    code, output = deadletter("replay", dead().pk, *YES, "--at", local.isoformat())
    assert (code, Replay.objects.get().start_at, driver.drive()) == (0, at, 0)
    assert f"starts at {local}" in output
    assert "scheduled" in deadletter("replays")[1]


@pytest.mark.parametrize(
    ("at", "code", "message"),
    [("2001-01-01", 1, "has passed"), ("9999-12-31", 1, "366 days"), ("soon", 2, "invalid")],
)
def test_a_time_that_cannot_be_meant_is_refused(deadletter, at, code, message):
    result = deadletter("replay", dead().pk, *YES, "--at", at)
    assert (result[0], message in result[1], states(DeadLetter)) == (code, True, ["open"])


def test_the_command_shows_approves_and_follows_a_replay(deadletter, policy, script):
    policy(needs_approval=True, side_effects=["charges a card"])
    many_dead(2)
    person("lead", "supervisors")
    made = deadletter("replay", "--all", "--json", *YES)[1]["replay"]
    listed = deadletter("replays", "--state", "awaiting_approval", "--json")[1]["replays"]
    assert [row["id"] for row in listed] == [made]
    assert "may repeat: charges a card" in deadletter("replays", "show", made)[1]
    assert deadletter("replays", "approve", made, *YES[1:])[0] == 1
    assert deadletter("replays", "approve", made, "--as", "lead", "--reason", "fine")[0] == 0

    script[:] = ["ok", outage()]
    run_jobs()
    code, data = deadletter("replays", "show", made, "--wait", "--json")
    assert (code, data["state"], data["approved_by"]) == (3, "finished", "lead")
    assert states(ReplayItem) == ["succeeded", "failed_same"]
    assert deadletter("replays", "cancel", made, "--as", "lead")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["show"], 2), (["list", 1], 2), (["pause", 1], 2), (["show", 2**70], 1)],
)
def test_the_command_refuses_what_makes_no_sense(deadletter, arguments, code):
    assert deadletter("replays", *arguments)[0] == code


def test_the_reason_for_a_control_loses_the_jobs_own_secrets(script):
    user = person("controller")
    made = replay(user, dead(password="marked-value"), dead(), now=False).replay
    console.pause(made.pk, user=user, reason="marked-value was rotated")
    assert AuditEvent.objects.latest("pk").reason == "[redacted] was rotated"
