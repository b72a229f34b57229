from django_deadletter import errors
from django_deadletter.models import Attempt, CounterBatch, DeadLetter, Job
from django_deadletter.store import counters
from django_deadletter.testing import run_jobs
from tests.testapp import tasks


def counted(name):
    return counters.of(counters.totals(), name)


def test_outcomes_are_counted_and_outlast_their_jobs_and_a_fold(script):
    script += ["ok", errors.Skip("declined"), errors.Transient(), KeyError()]
    for order in 1, 1, 2, 3:
        tasks.keyed.enqueue(order)
    run_jobs()
    before = counters.totals()
    for model in DeadLetter, Attempt, Job:
        model.objects.all().delete()

    assert counters.fold()[0] == 4
    assert (counters.totals(), CounterBatch.objects.count()) == (before, 1)
    task = tasks.keyed.module_path
    assert counted("finished") == {
        ("default", "succeeded"): 1,
        ("default", "skipped"): 2,
        ("default", "dead"): 1,
    }
    assert counted("skipped") == {(task, "duplicate"): 1, (task, "declined"): 1}
    assert counted("dead_letters") == {(task, "unexpected", "KeyError"): 1}
    assert counted("attempts")[task, "retried", "transient"] == 1
    assert sum(n for (_, le), n in counted("run_seconds").items() if le != "sum") == 4


def test_label_values_are_bounded_and_stay_the_same_through_a_fold(db):
    for number in range(250):
        counters.add({("skipped", "task", f"order {number}"): 1})
    before = counted("skipped")
    counters.fold()
    assert counted("skipped") == before
    assert (len(before), before["task", "other"]) == (201, 50)
    assert counters.reason_label("<b>a sentence</b>") == "other"
