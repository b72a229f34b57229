from contextlib import contextmanager

import pytest
from django.contrib.auth.models import User

from django_deadletter import errors
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.models import DeadLetter, Job
from tests.support import inline
from tests.support.doubts import in_doubt
from tests.support.letters import dead, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


def test_a_dry_run_reports_each_problem_and_fails(deadletter, policy):
    dead(1, task=tasks.keyed)
    refused, unfit = dead(2, task=tasks.keyed), dead(3, task=tasks.keyed)
    in_doubt(4, task=tasks.keyed)
    Job.objects.filter(pk=unfit.job_id).update(payload='{"args": [], "kwargs": {}}')
    policy(precheck=lambda order_id, note: order_id != 2)

    code, data = deadletter("replay", "--all", "--dry-run", "--json")
    assert (code, data["problems"]) == (3, 3)
    assert [(failure["id"], failure["reason"]) for failure in data["failures"]] == [
        (refused.pk, "precheck_failed"),
        (unfit.pk, "arguments_do_not_fit"),
    ]
    output = deadletter("replay", "--all", "--dry-run")[1]
    assert f"dead letter {refused.pk}, precheck_failed" in output
    assert "One of its effects is in doubt" in output


def test_a_dry_run_calls_no_handler_and_keeps_no_write(deadletter, policy, script):
    dead(1, task=tasks.keyed)
    script[:], made = ["not taken"], []
    policy(precheck=lambda **arguments: made.append(User.objects.create(username="stray")))
    assert deadletter("replay", "--all", "--dry-run", "--yes")[0] == 0
    assert (len(made), script, states(DeadLetter)) == (1, ["not taken"], ["open"])
    assert not User.objects.filter(username="stray").exists()


class Watching:
    seen = []

    @contextmanager
    def wrap(self, job):
        try:
            yield
        except Exception as error:
            self.seen.append((job.redact(str(error)), job.is_final(error)))
            raise


@pytest.mark.parametrize(("kind", "is_final"), [(errors.Transient, False), (KeyError, True)])
def test_middleware_sees_a_dry_run_as_it_would_an_attempt(settings, script, kind, is_final):
    def refuse(card, **others):
        raise kind(f"{card} was refused")

    script.append(refuse)
    job = Job.objects.get(pk=tasks.with_secret.enqueue(1, "opaque-card-7").id)
    settings.DEADLETTER = {"POLICY": {"max_attempts": 1}}
    inline.run_once()
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.Watching"], "POLICY": {"precheck": refuse}}
    job.refresh_from_db()
    assert dry_run(job)
    text, found = Watching.seen.pop()
    assert ("opaque-card-7" in text, "was refused" in text, found) == (False, True, is_final)
