"""Long histories on a job's page, and what tells failure groups apart."""

import html
import re
from contextlib import suppress
from datetime import timedelta

import pytest
from django.utils import timezone

from django_deadletter import effect, errors
from django_deadletter.admin import job_details
from django_deadletter.models import Attempt, FailureGroup
from django_deadletter.services import erasure
from django_deadletter.testing import run_jobs
from tests.support.letters import dead, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script", "lead")


def every_page(client, address, section):
    """The text of a page, and of those that its section's links lead to."""
    first = client.get(address).text
    links = re.findall(rf'href="(\?[^"]*)#{section}"', first)
    return first + "".join(client.get(address + html.unescape(link)).text for link in links)


def test_each_of_71_attempts_can_be_opened_with_its_message_and_traceback(client):
    letter = dead()
    times = dict.fromkeys(["started_at", "finished_at"], letter.died_at)
    Attempt.objects.bulk_create(
        Attempt(job=letter.job, number=n, message=f"said {n}.", traceback=f"came {n}.", **times)
        for n in range(2, 72)
    )
    for address in url("deadletter_change", letter.pk), url("job_change", letter.job_id):
        text = every_page(client, address, "attempts")
        assert [
            n for n in range(2, 72) if f"said {n}." not in text or f"came {n}." not in text
        ] == []
        assert "said 71." in client.get(address, {"attempts": "x", "effects": "9" * 30}).text


def test_every_effect_of_a_job_can_be_reached(client, script, monkeypatch):
    monkeypatch.setattr(job_details, "_EFFECTS_SHOWN", 2)
    script.append(lambda *_: [effect(f"mail-{n}", lambda key: 1) for n in range(5)])
    job = tasks.scripted.enqueue()
    run_jobs()
    text = every_page(client, url("job_change", job.id), "effects")
    assert re.findall(r'<th scope="row">mail-(\d)', text) == list("01234")


def test_a_job_that_cannot_run_again_is_not_described_as_if_it_could(client, lead):
    def refused(key):
        raise errors.NotFound(performed=False)

    def give_up(*_):
        with suppress(errors.NotFound):
            effect("charge", refused)

    tasks.script[:] = [give_up]
    succeeded, duplicate = tasks.keyed.enqueue(1).id, tasks.keyed.enqueue(1).id
    run_jobs()
    for job in succeeded, duplicate:
        text = client.get(url("job_change", job)).text
        assert "Not performed" in text
        assert "a replay" not in text and "runs again" not in text
    assert f"Skipped as a duplicate of job {succeeded}" in text

    letter = dead()
    erasure.erase(letter.job_id, user=lead, reason="asked")
    text = client.get(url("deadletter_change", letter.pk)).text
    assert "can never run again" in text
    assert [word for word in ("Reveal", "Reopen", "Traceback", "runs again") if word in text] == []


def test_a_regressions_row_says_when_it_came_back(client):
    dead()
    assert "Came back" not in client.get(url("deadletter_overview")).text
    now = timezone.now()
    FailureGroup.objects.update(
        first_seen_at=now - timedelta(days=60), regressed_at=now - timedelta(hours=3, minutes=1)
    )
    text = client.get(url("deadletter_overview")).text
    assert re.search(r"Came back</span>\s*<time[^>]*>3.h", text)


def test_groups_of_one_task_and_error_say_where_each_failed(client, script):
    def charge(*_):
        raise errors.NotFound

    def refund(*_):
        raise errors.NotFound

    for step in charge, refund:
        script.append(step)
        tasks.scripted.enqueue()
        run_jobs()
    text = client.get(url("deadletter_overview")).text
    assert "NotFound in charge (test_details.py)" in text
    assert "NotFound in refund (test_details.py)" in text
    assert all(f"<code>{group.pk[:7]}</code>" in text for group in FailureGroup.objects.all())
