"""A job stores only a name, so a task runs as it was declared or is refused before that."""

import sys
from importlib import import_module, reload

import pytest

from django_deadletter import enqueue_many
from django_deadletter.core.compat import InvalidTask
from django_deadletter.models import Job
from django_deadletter.policy.names import tasks_in
from django_deadletter.testing import run_jobs

pytestmark = pytest.mark.django_db

PRELUDE = """
from functools import wraps
from platform import python_version

from django_deadletter import task
from django_deadletter.core.compat import task as django_task


def wrapper(function):
    return wraps(function)(lambda: f"wrapped {function()}")


def f():
    return "f"


@task(timeout=60)
def other():
    return "other"

"""


@pytest.fixture
def declare(tmp_path, monkeypatch, settings):
    def load(source):
        (tmp_path / "declared.py").write_text(PRELUDE + source)
        return import_module("declared")

    monkeypatch.syspath_prepend(tmp_path)
    settings.DEADLETTER = {}  # Forgets the tasks of the last test.
    yield load
    sys.modules.pop("declared", None)


@pytest.mark.parametrize("second", ["task(timeout=0.5)(f)", "task(f)"])
def test_a_function_cannot_have_two_policies(declare, second):
    with pytest.raises(TypeError, match="already a task with other options"):
        declare(f"a = task(timeout=60)(f); b = {second}")


@pytest.mark.parametrize(
    ("source", "returned"),
    [
        ("x = task(f)", "f"),
        ("x = django_task(f).using(priority=1)", "f"),
        ("y = task(timeout=5)(f); x = task(timeout=5, priority=1)(f)", "f"),
        ("x = task(wrapper(f))", "wrapped f"),
        ("x = other = task(timeout=5)(wrapper(other.func))", "wrapped other"),
    ],
)
def test_a_task_that_its_name_leads_to_runs_as_declared(declare, source, returned):
    declare(source).x.enqueue()
    assert run_jobs()[0].return_value == returned


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = task(wrapper(other.func))", "would run another task"),
        ("x = django_task(wrapper(other.func))", "would run another task"),
        ("y = task(f); x = task(wrapper(f))", "would run another task"),
        ("x = django_task(other.func)", "would run another task"),
        ("x = other\n@task\ndef other(): ...", "would run another task"),
        ("y = task(wrapper(f)); x = task(wrapper(f))", "several tasks have this name"),
        ("x = django_task(python_version)", "no worker can load it"),
        ("x = task(lambda: 1)", "no worker can load it"),
    ],
)
def test_any_other_is_refused_before_anything_is_stored(declare, source, words):
    declared = declare(source).x
    for enqueue in declared.enqueue, lambda: enqueue_many(declared, [{}]):
        with pytest.raises(InvalidTask, match=words):
            enqueue()
    assert not Job.objects.exists()


def test_a_wrapper_does_not_hide_the_schedule_of_the_task_that_it_wraps(declare):
    module = declare("x = task(wrapper(other.func))")
    assert tasks_in(["declared"])["declared.other"] is module.other


def test_tasks_from_before_and_after_a_reload_both_work(declare):
    module = declare("x = task(retry_on=[KeyError], backoff=lambda n: 1)(f)")
    tasks = [module.x, module.other, reload(module).x, module.other]
    for each in tasks:
        each.enqueue()
    assert [result.return_value for result in run_jobs()] == ["f", "other"] * 2
