import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.html import strip_tags

from django_deadletter import console
from django_deadletter.models import Job, Key
from django_deadletter.services import job_controls, pausing
from tests.support.letters import dead, replay, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


def test_the_search_finds_the_tasks_and_queues_that_entries_are_about(client, lead):
    replay(lead, dead(), dead(1, task=tasks.keyed))
    console.dismiss([dead().pk], user=lead, reason="too old")
    job_controls.cancel(Job.objects.get(pk=tasks.keyed.enqueue(2).id), user=lead, reason="no")
    pausing.pause(Key.Kind.QUEUE_PAUSE, "default", user=lead, reason="deploy")

    def found(query):
        page = client.get(url("auditevent_changelist"), {"q": query})
        return [event.action for event in page.context["cl"].result_list]

    assert found("KEYED") == found("tests.testapp.tasks.keyed") == ["cancel_job", "replay"]
    assert found("scripted lead") == ["dismiss", "replay"]
    assert found('scripted "too old"') == ["dismiss"]
    assert found("default") == ["pause_queue"]


def test_an_entry_names_its_one_dead_letter_and_its_task_with_no_query_of_its_own(client, lead):
    counts = []
    for letter in [dead(), dead(), dead()]:
        replay(lead, letter)
        with CaptureQueriesContext(connection) as queries:
            page = client.get(url("auditevent_changelist"))
        counts.append(len(queries))
        assert f"Dead letter {letter.pk}{letter.task}" in strip_tags(page.text)
    assert counts[1] == counts[2]
