import math
from datetime import timedelta

import pytest
from django.core.exceptions import ObjectDoesNotExist
from django.db import IntegrityError, transaction
from django.db.models import F

from django_deadletter import effect, errors
from django_deadletter.execution.journal import Journal
from django_deadletter.models import Attempt, DeadLetter, Job
from django_deadletter.store.dead_letters import opening
from tests.support import inline
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


def fail_with(*steps):
    """Run one job to its end. Returns it and the delay before each retry."""
    tasks.script[:] = steps
    job = Job.objects.get(pk=tasks.scripted.enqueue().id)
    delays = []
    while job.finished_at is None:
        inline.skip_waits()
        inline.run_once()
        job.refresh_from_db()
        if job.state == "scheduled":
            delays.append(round((job.run_at - job.state_changed_at).total_seconds(), 1))
    return job, delays


def raised_from(outer, cause):
    outer.__cause__ = cause
    return outer


def test_by_default_a_transient_error_gets_five_attempts_with_a_fourfold_backoff():
    job, delays = fail_with(*[errors.Transient("down")] * 5)
    assert (job.state, job.attempts, delays) == ("dead", 5, [15, 60, 240, 960])
    assert job.reason == "down (no attempts left)"


@pytest.mark.parametrize(
    ("backoff", "delays"),
    [
        (timedelta(minutes=5), [300, 1200, 1800]),
        ([1, 7], [1, 7, 7]),
        (lambda attempt: attempt * 10, [10, 20, 30]),
    ],
)
def test_backoff_is_a_first_delay_a_list_or_a_function(policy, backoff, delays):
    policy(backoff=backoff)
    assert fail_with(*[errors.Transient()] * 3, "ok")[1] == delays


def test_jitter_spreads_the_retries(policy):
    policy(backoff=[100], jitter=50, max_attempts=20)
    delays = fail_with(*[errors.Transient()] * 20)[1]
    assert all(100 <= delay <= 150 for delay in delays)
    assert len(set(delays)) > 5


def test_a_broken_backoff_function_ends_the_job_and_says_so(policy):
    policy(backoff=lambda attempt: 1 / 0)
    job, _ = fail_with(errors.Transient())
    assert job.dead_letter.category == "transient"
    assert "backoff function raised ZeroDivisionError" in job.reason


@pytest.mark.parametrize(
    ("error", "category"),
    [
        (errors.NotFound(), "not_found"),
        (ObjectDoesNotExist(), "not_found"),
        (errors.InvalidInput(), "invalid_input"),
        (errors.Unauthorized(), "unauthorized"),
        (KeyError(), "unexpected"),
        (SystemExit(0), "unexpected"),
        (KeyboardInterrupt(), "unexpected"),
        (raised_from(errors.InvalidInput(), ConnectionError()), "invalid_input"),
        (ExceptionGroup("both", [ConnectionError(), errors.NotFound()]), "not_found"),
    ],
)
def test_an_error_that_a_retry_cannot_help_is_dead_at_once(error, category):
    job, _ = fail_with(error)
    assert (job.attempts, job.dead_letter.category) == (1, category)


def test_classification_looks_through_causes_but_not_through_a_bug_in_an_except_block():
    def buggy_handler():
        try:
            raise ConnectionError
        except ConnectionError:
            return {}["missing"]

    job, _ = fail_with(raised_from(RuntimeError(), ConnectionResetError()), buggy_handler)
    assert [attempt.category for attempt in job.history.all()] == ["transient", "unexpected"]


def test_attempts_can_be_set_by_category(policy):
    policy(max_attempts={"unexpected": 2, "transient": 7}, backoff=[1])
    assert fail_with(KeyError(), KeyError())[0].attempts == 2
    assert fail_with(*[errors.Transient()] * 7)[0].attempts == 7


def test_mixed_failures_share_the_highest_limit():
    job, _ = fail_with(*[errors.Timeout(), errors.Transient()] * 2, errors.WorkerLost())
    assert (job.state, job.attempts) == ("dead", 5)


def test_throttling_waits_as_told_and_uses_no_attempts(policy):
    policy(max_attempts=2)
    job, delays = fail_with(*[errors.Throttled(retry_after=s) for s in (60, 5, 0, 90)], "ok")
    assert (job.state, delays) == ("succeeded", [60, 5, 1, 90])


def test_throttles_do_not_lengthen_the_backoff_of_other_errors():
    steps = [errors.Throttled(), errors.Throttled(), errors.Transient(), errors.Transient(), "ok"]
    assert fail_with(*steps)[1] == [15, 60, 15, 60]


@pytest.mark.parametrize(("given", "delay"), [("90", 90), (-0.2, 1), ("soon", 15), (math.nan, 15)])
def test_retry_after_is_taken_as_providers_give_it(given, delay):
    assert fail_with(errors.Throttled(retry_after=given), "ok")[1] == [delay]


def test_a_subclass_with_its_own_init_keeps_its_category():
    class Declined(errors.InvalidInput):
        def __init__(self, code):
            self.reason = code

    letter = fail_with(Declined(51))[0].dead_letter
    assert (letter.category, letter.reason) == ("invalid_input", "51")


def test_no_retry_is_planned_past_the_window():
    job, _ = fail_with(errors.Throttled(retry_after=timedelta(hours=2)))
    assert job.dead_letter.category == "throttled"
    assert "retry window" in job.reason


def test_the_window_runs_from_the_first_claim(script, policy):
    policy(retry_window=3600)
    script += [errors.Transient(), errors.Transient()]
    tasks.scripted.enqueue()
    inline.run_once()
    Job.objects.update(window_since=F("window_since") - timedelta(minutes=59, seconds=30))
    inline.drain()
    assert (Job.objects.get().state, Job.objects.get().attempts) == ("dead", 2)


def test_max_same_error_counts_identical_failures_in_a_row(policy):
    policy(max_same_error=2)
    job, _ = fail_with(errors.Transient("a"), TimeoutError(), *map(errors.Transient, "bc"))
    assert job.attempts == 4
    assert "same error 2 times" in job.reason


def test_retry_on_makes_an_error_transient(policy):
    policy(retry_on=[LookupError, ObjectDoesNotExist])
    assert fail_with(KeyError(), ObjectDoesNotExist(), "ok")[0].state == "succeeded"


def test_a_tasks_classify_comes_before_the_projects(settings):
    def of_task(error):
        return errors.Transient if isinstance(error, KeyError) else None

    settings.DEADLETTER = {
        "POLICY": {"classify": lambda error: errors.Unauthorized(reason="by_project")},
        "OVERRIDES": {tasks.scripted.module_path: {"classify": of_task}},
    }
    job, _ = fail_with(KeyError(), ValueError())
    assert [a.category for a in job.history.all()] == ["transient", "unauthorized"]
    assert job.dead_letter.reason == "by_project"


def test_a_broken_classify_does_not_hide_the_real_error(policy):
    policy(classify=lambda error: "transient")
    error = fail_with(KeyError("real"))[0].dead_letter.last_error
    assert error.error_type == "builtins.KeyError"
    assert "`classify` failed" in error.traceback


def test_overrides_beat_the_decorator_which_beats_the_policy(settings):
    settings.DEADLETTER = {"POLICY": {"owner": "everyone"}}
    assert fail_with(KeyError())[0].dead_letter.owner == "payments"
    settings.DEADLETTER = {"OVERRIDES": {tasks.scripted.module_path: {"owner": "night shift"}}}
    assert fail_with(KeyError())[0].dead_letter.owner == "night shift"


def test_a_skip_ends_with_its_reason_and_no_dead_letter():
    job, _ = fail_with(errors.Skip("card_declined"))
    result = tasks.scripted.get_result(str(job.pk))
    assert (job.state, job.reason, result.status) == ("skipped", "card_declined", "FAILED")
    assert result.errors[0].exception_class is errors.Skip
    assert not DeadLetter.objects.exists()


def test_a_best_effort_job_retries_and_then_is_skipped(policy):
    policy(best_effort=True, max_attempts=2)
    job, _ = fail_with(*[errors.Transient(reason="down")] * 2)
    assert (job.state, job.attempts, job.reason) == ("skipped", 2, "down (no attempts left)")
    assert not DeadLetter.objects.exists()


def test_a_dead_letter_holds_the_whole_story(settings):
    settings.DEADLETTER = {"ENVIRONMENT": "staging", "CODE_VERSION": "v7"}
    last = raised_from(errors.InvalidInput("no mailbox", reason="invalid_recipient"), OSError("x"))
    job, _ = fail_with(ConnectionError("first"), last)

    letter = job.dead_letter
    assert (letter.state, letter.task, letter.reason) == ("open", job.task, "invalid_recipient")
    assert (letter.environment, letter.code_version) == ("staging", "v7")
    assert (letter.first_error.message, letter.last_error.message) == ("first", "no mailbox")
    assert letter.last_error.causes == "OSError: x"
    assert "in play" in letter.last_error.traceback
    assert "django_deadletter/" not in letter.last_error.traceback
    assert [(a.number, a.outcome, a.worker, a.code_version) for a in job.history.all()] == [
        (1, "retried", "inline", "v7"),
        (2, "dead", "inline", "v7"),
    ]
    result = tasks.scripted.get_result(str(job.pk))
    assert [e.exception_class for e in result.errors] == [ConnectionError, errors.InvalidInput]


def test_a_job_does_not_die_without_its_dead_letter(monkeypatch):
    monkeypatch.setattr(opening, "open_for", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fail_with(KeyError())
    assert (Job.objects.get().state, Attempt.objects.count()) == ("running", 0)


def test_the_fingerprint_ignores_the_message_but_not_the_type_or_the_place():
    def elsewhere():
        raise KeyError("a")

    steps = [KeyError("a"), KeyError("b"), ValueError("a"), elsewhere]
    prints = [fail_with(step)[0].dead_letter.fingerprint for step in steps]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


def test_the_fingerprint_has_none_of_this_packages_frames(monkeypatch):
    def refuse(key):
        raise errors.InvalidInput(performed=False)

    def handler():
        effect("charge", refuse)

    before = fail_with(handler)[0].dead_letter.fingerprint
    moved = Journal.run_effect.__code__.replace(co_qualname="Moved.elsewhere")
    monkeypatch.setattr(Journal.run_effect, "__code__", moved)
    assert fail_with(handler)[0].dead_letter.fingerprint == before


class Awkward(Exception):
    def __init__(self, *, required):
        super().__init__()

    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error", [Awkward(required=1), ValueError("a\0b\ud800"), errors.NotFound(reason="a\0\nb")]
)
def test_any_exception_can_be_recorded(error):
    letter = fail_with(error)[0].dead_letter
    assert letter.error_type.endswith(type(error).__name__)
    assert "in play" in letter.last_error.traceback
    assert letter.reason.isprintable()


def test_a_huge_error_is_cut_and_keeps_both_ends():
    text = fail_with(ValueError("start " + "é " * 500_000 + "end"))[0].history.get().traceback
    assert len(text.encode()) <= 64 * 1024
    assert "ValueError: start" in text
    assert text.endswith("end\n")


def test_stored_arguments_that_no_longer_fit_are_invalid_input():
    tasks.echo.enqueue()
    Job.objects.update(payload='{"args":[],"kwargs":{"removed":1}}')
    inline.drain()
    letter = DeadLetter.objects.get()
    assert letter.category == "invalid_input"
    assert "'removed'" in letter.last_error.message


@pytest.mark.parametrize(
    "change",
    [{"state": "succeeded"}, {"state": "running"}, {"state": "blocked"}, {"state": "lost"}],
)
def test_the_database_refuses_an_impossible_job(change):
    tasks.echo.enqueue()
    with pytest.raises(IntegrityError), transaction.atomic():
        Job.objects.update(**change)
