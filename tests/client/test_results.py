"""A return value that is gone raises an error that says why. It is never a silent None."""

from datetime import timedelta

import pytest
from django.utils import timezone

from django_deadletter import step, task
from django_deadletter.core.compat import signals
from django_deadletter.models import Job
from django_deadletter.store.dead_letters import erasing
from django_deadletter.testing import run_jobs
from tests.support import flows

pytestmark = pytest.mark.django_db


@task(idempotency_key="{order}", secret_args=["card"])
def charge(order: int, card: str = ""):
    return {1: f"receipt {card}", 2: object(), 3: None}[order]


@task(idempotency_key="{order}")
def notify(order: int) -> None: ...


def finished(result):
    run_jobs()
    result.refresh()
    assert result.status == "SUCCESSFUL"
    return result


def assert_gone(result, words):
    with pytest.raises(ValueError, match=f"Job {result.id} has no return value.*{words}"):
        _ = finished(result).return_value


def prune_after_eight_days(deadletter):
    Job.objects.update(finished_at=timezone.now() - timedelta(days=8))
    deadletter("prune")
    assert not Job.objects.exists()


def test_a_duplicate_has_the_first_result_until_that_job_is_pruned(deadletter):
    first = finished(charge.enqueue(1))
    assert finished(charge.enqueue(1)).return_value == first.return_value == "receipt "
    prune_after_eight_days(deadletter)
    assert_gone(charge.enqueue(1), f"duplicate of job {first.id}, and that job has been pruned")


def test_a_duplicate_never_gets_the_result_of_a_job_that_took_over_the_id():
    finished(charge.enqueue(3))
    duplicate, stranger = finished(charge.enqueue(3)), finished(charge.enqueue(1))
    Job.objects.filter(pk=duplicate.id).update(duplicate_of=stranger.id)
    assert_gone(duplicate, "pruned")


def test_none_is_still_none_where_it_is_the_truth(deadletter):
    assert [finished(charge.enqueue(3)).return_value for _ in range(2)] == [None, None]
    finished(notify.enqueue(1))
    prune_after_eight_days(deadletter)
    assert finished(notify.enqueue(1)).return_value is None


def test_a_result_that_was_not_kept_says_so_also_to_a_receiver():
    def receiver(task_result, **kwargs):
        heard.append(task_result)

    heard = []
    signals.task_finished.connect(receiver)
    try:
        assert_gone(charge.enqueue(2), "not kept.*<class 'object'>")
    finally:
        signals.task_finished.disconnect(receiver)
    with pytest.raises(ValueError, match="not kept"):
        _ = heard[0].return_value
    assert_gone(charge.enqueue(2), "duplicate.*not kept")


def test_an_erased_result_says_so():
    first = finished(charge.enqueue(1))
    erasing.erase(Job.objects.get())
    assert_gone(first, "erased")
    assert_gone(charge.enqueue(1), "duplicate.*erased")


def test_a_result_whose_key_is_gone_says_so(settings):
    result = finished(charge.enqueue(1, "4242-secret"))
    settings.SECRET_KEY = "another"
    assert_gone(result, "SECRET_KEY_FALLBACKS")


def test_a_step_or_a_job_that_returns_what_enqueue_did_keeps_the_jobs_id(flow):
    @flow
    def parent(n):
        return [step("mail", lambda: flows.member.enqueue()), flows.member.enqueue()]

    parent.enqueue()

    first, *others = run_jobs()
    assert first.return_value == [other.id for other in others]
