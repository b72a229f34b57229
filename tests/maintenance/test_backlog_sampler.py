"""The samples behind the chart of a task's backlog."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from django_deadletter import enqueue_many
from django_deadletter.maintenance.backlog_sampler import BacklogSampler
from django_deadletter.models import BacklogPeak, Job
from django_deadletter.monitoring.tasks import Backlog, History
from django_deadletter.store import backlog, retention
from django_deadletter.store.activity import SPANS
from django_deadletter.testing import run_jobs
from tests.support import inline
from tests.testapp import tasks

pytestmark = pytest.mark.django_db
# The start of a period of every length, years ago.
MIDNIGHT = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def sample_at(monkeypatch):
    def sample(minute):
        with monkeypatch.context() as patch:
            patch.setattr(backlog.db, "now", lambda: MIDNIGHT.timestamp() + 60 * minute)
            return BacklogSampler().run().done

    return sample


def peaks(task, span, minute):
    history = History(None, SPANS[span], MIDNIGHT + timedelta(minutes=minute))
    return history.backlog_peaks(task.module_path, Backlog())


def test_a_sample_counts_the_queued_and_blocked_jobs_of_each_task(sample_at):
    enqueue_many(tasks.keyed, [{"order_id": 7}] * 3)
    inline.claim(3)
    tasks.keyed.enqueue(8), tasks.echo.enqueue()
    tasks.echo.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()
    assert Job.objects.filter(state="running").count() == 1
    sample_at(0)
    assert (peaks(tasks.keyed, "hour", 0)[-1], peaks(tasks.echo, "hour", 0)[-1]) == ((3, 2), (1, 0))


def test_a_period_keeps_its_largest_sample_and_one_without_a_sample_is_not_zero(sample_at):
    enqueue_many(tasks.echo, [{}] * 5)
    assert [sample_at(0), sample_at(1)] == [1, 0]
    run_jobs()
    sample_at(2)
    tasks.echo.enqueue()
    sample_at(6), sample_at(60)
    assert peaks(tasks.echo, "hour", 6)[-5:] == [None, (5, 0), (0, 0), None, (1, 0)]
    assert peaks(tasks.echo, "day", 60)[-3:] == [None, (5, 0), (1, 0)]
    assert peaks(tasks.echo, "week", 60)[-2:] == [None, (5, 0)]


def test_samples_are_pruned_when_no_chart_shows_them(sample_at):
    sample_at(0)
    BacklogSampler().run()
    for rule in retention.due():
        retention.prune_batch(rule)
    assert [row.start > MIDNIGHT.timestamp() for row in BacklogPeak.objects.all()] == [True] * 3
