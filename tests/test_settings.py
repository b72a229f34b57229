"""The DEADLETTER setting."""

from dataclasses import fields

import pytest

from django_deadletter.core.conf import Config, config
from tests.monitoring.test_checks import messages


def test_a_setting_that_is_none_is_unset(settings):
    settings.DEADLETTER = dict.fromkeys({field.name for field in fields(Config)} - {"RETENTION"})
    assert (config(), messages()) == (Config(), [])


@pytest.mark.parametrize("key", ["CODE_VERSOIN", "RETENTION"])
def test_none_hides_no_typo_and_is_not_taken_for_the_default_retention(settings, key):
    settings.DEADLETTER = {key: None}
    [(id_, text)] = messages()
    assert id_ == "E001" and key in text


def test_a_period_of_none_is_still_for_ever(settings):
    settings.DEADLETTER = {"RETENTION": {"jobs": None}}
    assert config().RETENTION.jobs is None
