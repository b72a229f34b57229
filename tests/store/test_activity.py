"""The tasks' history, which the fold of the counters writes."""

import math
from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from django_deadletter import errors
from django_deadletter.models import Attempt, CounterBatch, DeadLetter, Job, TaskActivity
from django_deadletter.monitoring import trends
from django_deadletter.monitoring.tasks import History, percentile
from django_deadletter.store import counters, retention
from django_deadletter.store.activity import SPANS
from django_deadletter.testing import run_jobs
from tests.support.activity import ran
from tests.testapp import tasks


def history(span="hour"):
    return History(None, SPANS[span], trends.now())


def test_attempts_are_counted_once_by_task_and_outlast_their_jobs(script, settings):
    settings.DEADLETTER = {"OVERRIDES": {tasks.flows.module_path: {"best_effort": True}}}
    for steps in ["ok"], [errors.Skip("declined")], [errors.Transient(), KeyError()]:
        script += steps
        tasks.scripted.enqueue()
        run_jobs()
        counters.fold()
    script.append(KeyError())
    tasks.flows.enqueue()
    run_jobs()
    for model in DeadLetter, Attempt, Job:
        model.objects.all().delete()
    counters.fold(), counters.fold()

    for span in SPANS:
        found = history(span).by_task()
        own, given_up = found[tasks.scripted.module_path], found[tasks.flows.module_path]
        assert (own.succeeded, own.skipped, own.failed, own.dead) == (1, 1, 2, 1)
        assert sum(own.waits.values()) == sum(own.runs.values()) == 4
        assert (given_up.done, given_up.failed, given_up.dead) == (0, 1, 0)


def test_counts_belong_to_the_time_of_their_attempt_however_late_they_are_folded(db):
    for hours in 0, 3, 50, 3, 24 * 8:
        ran("pay", ago=timedelta(hours=hours), fold=False)
    counters.fold()
    done = {span: [p.done for p in history(span).by_period() if p.done] for span in SPANS}
    assert (done["hour"], done["day"], sum(done["week"])) == ([1], [2, 1], 4)


def test_a_rate_is_not_spread_over_the_days_before_the_history_began(db):
    ran("pay", ago=timedelta(days=1))
    assert 24 <= history("week").seconds / 3600 <= 30.1
    assert 23 <= history("day").seconds / 3600 <= 24
    assert history("week").began_at() and not history("day").began_at()


def test_history_is_pruned_once_no_chart_shows_it(db):
    for hours in 0, 3, 50, 24 * 8:
        ran(f"{hours} hours ago", ago=timedelta(hours=hours))
    totals = counters.totals()
    (rule,) = retention.due()
    assert retention.prune_batch(rule) == 6
    kept = {(span, task) for span in SPANS for task in history(span).by_task()}
    assert len(kept) == TaskActivity.objects.count() == 6
    assert counters.totals() == totals


def test_the_totals_keep_the_metrics_own_buckets_and_labels(db):
    ran("pay", waits=[0.3, 0.9], runs=[0.011, 0.05], fold=False)
    before = counters.totals()
    counters.fold()
    assert counters.totals() == before
    assert counters.of(before, "wait_seconds") == {("default", "1"): 2, ("default", "sum"): 1.2}
    assert before["run_seconds", "pay", "0.05"] == 2
    assert "task_wait" not in CounterBatch.objects.get().counts


def test_neither_an_endless_name_nor_a_newer_counter_stops_the_fold(db):
    counters.add({("from_a_newer_release",): 1})
    ran("".join(chr(0x4E00 + n * n % 20000) for n in range(5000)))
    assert counters.unfolded_since() is None
    assert sum(period.done for period in history().by_period()) == 1


@given(st.lists(st.floats(0.0011, 600_000), min_size=1), st.sampled_from([50, 95]))
def test_a_percentile_is_as_close_as_the_page_says(seconds, percent):
    counts = counters.Counts()
    counts.observe(("run_seconds",), seconds)
    histogram = {bound: int(n) for (_, bound), n in counts.items() if bound != "sum"}
    exact = sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1]
    assert exact / 1.5 <= percentile(histogram, percent) <= exact * 1.5
