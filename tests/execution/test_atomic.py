import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from django_deadletter import effect, errors, task
from django_deadletter.models import Job
from django_deadletter.testing import run_jobs
from tests.testapp import tasks
from tests.testapp.models import Entry


@task(atomic=True)
def writes():
    Entry.objects.create(label="once")
    tasks.echo.enqueue()
    return tasks.play()


def written():
    return Entry.objects.count(), Job.objects.filter(task=tasks.echo.module_path).count()


@pytest.fixture(params=["db", "transactional_db"], autouse=True)
def with_and_without_a_test_transaction(request):
    request.getfixturevalue(request.param)
    yield
    tasks.script.clear()


def test_a_failed_attempt_leaves_no_write_and_no_job_behind():
    tasks.script[:] = [errors.Transient(), "done"]
    writes.enqueue()
    result = run_jobs()[0]
    assert (result.return_value, result.attempts, written()) == ("done", 2, (1, 1))


@pytest.mark.parametrize(
    "step",
    [errors.Skip(), lambda: effect("send", str), lambda: transaction.set_rollback(True)],
    ids=["skip", "effect", "set_rollback"],
)
def test_without_a_success_nothing_is_written(step):
    tasks.script[:] = [step]
    writes.enqueue()
    assert (run_jobs()[0].status, written()) == ("FAILED", (0, 0))


def test_a_hook_that_raises_after_the_commit_does_not_undo_the_success():
    tasks.script[:] = [lambda: transaction.on_commit(lambda: 1 / 0)]
    writes.enqueue()
    assert (run_jobs()[0].status, written()) == ("SUCCESSFUL", (1, 1))


def test_an_async_handler_cannot_be_atomic(settings):
    with pytest.raises(TypeError, match="async"):
        task(atomic=True)(tasks.asynchronous.func)
    settings.DEADLETTER = {"OVERRIDES": {tasks.asynchronous.module_path: {"atomic": True}}}
    with pytest.raises(ImproperlyConfigured, match="async"):
        tasks.asynchronous.enqueue(1)
