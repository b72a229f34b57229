"""`deadletter jobs`, which lists, shows and cancels jobs."""

from datetime import timedelta

import pytest
from django.utils import timezone

from django_deadletter.models import AuditEvent, Job, Key, Tag
from django_deadletter.services import pausing
from tests.support import inline
from tests.support.letters import dead, person, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

KEYED = "tests.testapp.tasks.keyed"
YES = ("--yes", "--as", "operator", "--reason", "not wanted")


def only_keyed(user, permission):
    return {"tasks": [KEYED]} if permission in user.username.split("-") else None


@pytest.fixture
def listed(deadletter):
    return lambda *options: [
        j["id"] for j in deadletter("jobs", "list", *options, "--json")[1]["jobs"]
    ]


def test_list_has_the_living_jobs_that_match(deadletter, listed):
    ended = dead().job_id
    keyed = int(tasks.keyed.enqueue(7).id)
    later = tasks.echo.using(run_after=timezone.now() + timedelta(hours=1), queue_name="mail")
    mail = int(later.enqueue().id)
    Tag.objects.create(job_id=mail, name="customer:17")
    assert listed() == listed("--since", "2001-01-01") == [mail, keyed]
    assert listed("--task", f"{KEYED}\r") == listed("--search", "order 7") == [keyed]
    assert (
        listed("--queue=mail")
        == listed("--tag=customer:17")
        == listed("--state=scheduled")
        == [mail]
    )
    assert listed("--state=dead") == listed(ended) == [ended]
    assert listed("--before", "2001-01-01") == []
    assert "3 jobs. These are the newest 1" in deadletter("jobs", "--state=all", "--limit=1")[1]
    assert "did you mean" in deadletter("jobs", "--task", "keyd")[1]


def test_a_job_says_why_it_waits_in_the_words_of_its_page(deadletter, client, lead):
    job = int(tasks.scripted.enqueue(password="hunter2-zebra", cents=5).id)
    pausing.pause(Key.Kind.QUEUE_PAUSE, "default", user=lead, reason="deploy")
    inline.run_once()
    why = client.get(url("job_change", job)).context["next_step"]
    assert "its queue is resumed" in why
    assert why in deadletter("jobs", "list")[1]
    assert deadletter("jobs", "show", job, "--json")[1]["next_step"] == why
    text = deadletter("jobs", "show", job)[1]
    assert (why in text, '"cents": 5' in text, "zebra" in text) == (True, True, False)


def test_show_leads_to_the_dead_letter_and_opens_attempts(deadletter):
    letter = dead()
    assert deadletter("jobs", "show", letter.job_id, "--json")[1]["dead_letter"] == letter.pk
    assert "provider is down" in deadletter("jobs", "show", letter.job_id, "--attempt=1")[1]


def test_cancel_previews_and_then_cancels_and_audits_the_jobs(deadletter):
    running, *waiting = (int(tasks.keyed.enqueue(order).id) for order in range(3))
    inline.claim(1)
    tasks.echo.enqueue()
    code, text = deadletter("jobs", "cancel", "--task", KEYED)
    for part in ("3 jobs: 3 ready", f"2  {KEYED} (queued)", "It is running.", "This was a preview"):
        assert part in text
    assert (code, AuditEvent.objects.count()) == (0, 0)

    code, text = deadletter("jobs", "cancel", "--task", KEYED, *YES)
    assert (code, "Cancelled 3 jobs. 1 of them will end when" in text) == (0, True)
    assert states(Job) == ["running", "cancelled", "cancelled", "queued"]
    entry = AuditEvent.objects.get(action="cancel_job", actor="operator", reason="not wanted")
    assert sorted(entry.subjects.values_list("job_id", flat=True)) == [running, *waiting]
    code, data = deadletter("jobs", "cancel", *waiting, *YES, "--json")
    assert (code, data["cancelled"], AuditEvent.objects.count()) == (3, 0, 1)


def test_the_access_hook_narrows_what_is_shown_and_cancelled(deadletter, listed, settings):
    other, own = int(tasks.echo.enqueue().id), int(tasks.keyed.enqueue(1).id)
    settings.DEADLETTER = {"ACCESS": f"{__name__}.only_keyed"}
    person("narrow-view")
    person("narrow-control")
    assert listed("--as=narrow-view") == [own]
    assert deadletter("jobs", "show", other, "--as=narrow-view")[0] == 1
    code, text = deadletter("jobs", "cancel", "--all", *YES, "--as=narrow-control")
    assert (code, states(Job)) == (0, ["queued", "cancelled"])
    assert f"may not do that to job {other}" in text


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("cancel", *YES), 2),
        (("cancel", "--state=queued", *YES), 2),
        (("cancel", "--all", "--limit=1", *YES), 2),
        (("cancel", "--all", "--yes"), 2),
        (("cancel", "--all", *YES, "--reason= "), 1),
        (("cancel", "--all", *YES, "--as=viewer"), 1),
        (("cancel", 10**12, *YES), 1),
        (("list", *YES), 2),
        (("show",), 2),
    ],
)
def test_a_refusal_cancels_nothing(deadletter, arguments, code):
    tasks.echo.enqueue()
    person("viewer", "viewers")
    assert (deadletter("jobs", *arguments)[0], states(Job)) == (code, ["queued"])


def test_a_command_says_when_it_has_masked_part_of_its_reason(deadletter):
    job = tasks.echo.enqueue()
    _code, text = deadletter("cancel", job.id, *YES, "--reason", "leaked password=hunter2-4711")
    assert "looked like a secret" in text and "hunter2" not in text
