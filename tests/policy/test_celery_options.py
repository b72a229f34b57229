"""What a project is told when it writes one of Celery's options."""

from dataclasses import fields

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_deadletter import task
from django_deadletter.policy.celery_options import ADVICE
from django_deadletter.policy.options import Policy, build_policy
from tests.support import flows


def handler():
    pass


def test_one_error_has_the_advice_for_every_option_of_celery():
    with pytest.raises(TypeError) as raised:
        task(bind=True, max_retries=3, acks_late=True, queue="mail", timeout=5)(handler)

    assert str(raised.value).count("is Celery's option") == 4
    for ours in "current_job()", "max_attempts", "None is needed", "queue_name":
        assert ours in str(raised.value)


@pytest.mark.parametrize(
    "setting", [{"POLICY": {"time_limit": 5}}, {"OVERRIDES": {"a.b": {"time_limit": 5}}}]
)
def test_the_settings_get_the_same_advice(settings, setting):
    settings.DEADLETTER = setting

    with pytest.raises(ImproperlyConfigured, match=r"time_limit is Celery's option\. Use timeout"):
        build_policy("a.b", {})


def test_each_setting_of_a_celery_task_is_ours_or_has_advice():
    celery = pytest.importorskip("celery")
    ours = {field.name for field in fields(Policy)} | {"priority"}

    assert {name for name, _ in celery.Task.from_config} - ours <= ADVICE.keys()
    assert ours.isdisjoint(ADVICE)


@pytest.mark.parametrize(
    ("name", "words"), [("delay", "Use .enqueue"), ("s", "gather"), ("other", "has no attribute")]
)
def test_a_method_of_celery_names_ours(name, words):
    with pytest.raises(AttributeError, match=words):
        getattr(flows.member, name)
