"""What type checkers and people are told about a task's options. See also typed_tasks.py."""

from dataclasses import fields
from datetime import date, timedelta

import pytest

from django_deadletter.client.task_options import TaskOptions
from django_deadletter.core.compat import InvalidTask
from django_deadletter.policy.options import Policy
from tests.testapp import tasks


def test_the_typed_options_are_those_of_a_policy_and_of_django():
    expected = {field.name for field in fields(Policy)} | {"priority", "queue_name", "backend"}
    assert TaskOptions.__optional_keys__ == expected


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("when", [timedelta(hours=1), 60, 0, date(2030, 1, 1), "2030-01-01"])
def test_a_run_after_that_is_no_datetime_is_refused_with_advice(settings, use_tz, when):
    settings.USE_TZ = use_tz
    with pytest.raises(InvalidTask, match=r"timezone\.now\(\) \+ timedelta"):
        tasks.echo.using(run_after=when)
