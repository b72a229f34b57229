"""An idle worker asks one question, and that is enough to miss nothing."""

import math
import time

import pytest
from django.db import DatabaseError, connection, transaction

from django_deadletter.maintenance import services
from django_deadletter.models import AlertDelivery, Job
from tests.support import inline
from tests.support.workers import wait_for, wait_until
from tests.testapp import tasks, worker_tasks

EVERY_STATEMENT = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"file": {"class": "logging.FileHandler", "filename": "statements"}},
    "loggers": {"django.db.backends": {"level": "DEBUG", "handlers": ["file"]}},
}


def lookout_for(*queues):
    plan = services.steps("worker")
    for step in plan:
        step.due = math.inf
    return services.Lookout(plan, queues), plan


def due(plan):
    return {step.name for step in plan if step.due <= time.monotonic()}


def test_the_lookout_calls_the_steps_that_have_work_and_finds_jobs_in_its_own_queues(db):
    lookout, plan = lookout_for("mail")
    tasks.echo.enqueue()
    assert (lookout.step.run()[0], due(plan), lookout.may_have_deliveries()) == (0, set(), False)

    inline.claim(worker="one that died")
    Job.objects.filter(pk=tasks.echo.enqueue().id).update(state="scheduled")
    tasks.echo.using(queue_name="mail").enqueue()
    assert (lookout.step.run()[0], due(plan)) == (1, {"reaped", "promoted"})
    assert lookout_for()[0].step.run()[0] == 1


def test_when_the_lookout_fails_every_step_looks_for_itself(db):
    lookout, plan = lookout_for()
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {AlertDelivery._meta.db_table} RENAME TO out_of_reach")

    with pytest.raises(DatabaseError), transaction.atomic():
        lookout.step.run()

    assert due(plan) == {"reaped", "promoted", "admitted", "replayed", "folded"}


@pytest.mark.postgres
def test_an_idle_worker_asks_nothing_else_and_finds_a_job_whose_notification_was_lost(workers):
    log = workers.folder / "statements"

    def statements():
        return log.read_text().split("; alias=default")[:-1] if log.exists() else []

    def is_the_question(statement):
        return "min(check_at)" in statement and "queued" in statement

    def is_claimed_on_the_lookouts_word():
        wait_until(lambda: sum(map(is_the_question, statements()[-20:])) == 20)
        seen = len(statements())
        with transaction.atomic():
            result = worker_tasks.quick.enqueue()
            connection.run_on_commit.clear()
        wait_for(result, "succeeded")
        # The supervisor's own rare poll may come first, and begins with a peek.
        first = next(s for s in statements()[seen:] if "queued" in s and not is_the_question(s))
        return "picked" in first

    settings = {"DEBUG": True, "LOGGING": EVERY_STATEMENT, "deadletter": {"POLL_INTERVAL": 0.01}}
    workers.start("--processes", 1, lease=3600, **settings)
    assert any(is_claimed_on_the_lookouts_word() for _ in range(10))
