import pytest

from django_deadletter import errors
from django_deadletter.maintenance import services
from django_deadletter.models import DeadLetter, Job
from django_deadletter.store import leases
from tests.support import inline
from tests.testapp import tasks


def states():
    return list(Job.objects.order_by("pk").values_list("state", "attempts"))


def test_a_job_whose_key_has_succeeded_is_skipped_and_counts_as_successful(script):
    script.append("receipt")
    tasks.keyed.enqueue(7)
    inline.drain()
    again = tasks.keyed.enqueue(order_id=7)
    inline.drain()

    again.refresh()
    assert states() == [("succeeded", 1), ("skipped", 0)]
    assert (again.status, again.return_value) == ("SUCCESSFUL", "receipt")
    assert not DeadLetter.objects.exists()


def test_a_key_is_held_through_retries(script):
    script += [errors.Transient(), "ok"]
    for _ in range(3):
        tasks.keyed.enqueue(7)

    inline.run_once()
    assert states() == [("scheduled", 1), ("blocked", 0), ("blocked", 0)]
    inline.drain()
    assert states() == [("succeeded", 2), ("skipped", 0), ("skipped", 0)]


@pytest.mark.parametrize(("error", "state"), [(KeyError(), "dead"), (errors.Skip(), "skipped")])
def test_a_job_that_ends_without_success_passes_the_key_on(script, error, state):
    script += [error, "ok"]
    for _ in range(3):
        tasks.keyed.enqueue(7)
    inline.drain()
    assert states() == [(state, 1), ("succeeded", 1), ("skipped", 0)]


def test_a_key_belongs_to_its_task(db):
    tasks.keyed.enqueue(7), tasks.keyed.enqueue(8), tasks.keyed_too.enqueue(7)
    assert len(inline.claim(10)) == 3


def test_a_key_outlives_its_job(script):
    script.append("ok")
    tasks.keyed.enqueue(7)
    inline.drain()
    Job.objects.all().delete()
    tasks.keyed.enqueue(7)
    inline.drain()
    assert states() == [("skipped", 0)]


def test_maintenance_frees_the_key_of_a_job_that_was_deleted(script):
    script.append("ok")
    holder, _ = tasks.keyed.enqueue(7), tasks.keyed.enqueue(7)
    inline.claim(2)
    leases.renew("inline", (), (), after_outage=False)
    assert services.run_once()["admitted"] == 0

    Job.objects.filter(pk=holder.id).delete()

    assert services.run_once()["admitted"] == 1
    inline.drain()
    assert states() == [("succeeded", 1)]


def test_a_key_function_sees_defaults_and_may_decline(settings, db):
    def key(order_id, note):
        return f"{order_id}/{note}" if order_id else None

    settings.DEADLETTER = {"OVERRIDES": {tasks.keyed.module_path: {"idempotency_key": key}}}
    tasks.keyed.enqueue(7), tasks.keyed.enqueue(0)
    assert list(Job.objects.order_by("pk").values_list("idempotency_key", flat=True)) == ["7/", ""]


@pytest.mark.parametrize(("rule", "words"), [("{note}", "empty"), ("{note[id]}", "does not fit")])
def test_a_key_that_cannot_be_made_is_refused(settings, db, rule, words):
    settings.DEADLETTER = {"OVERRIDES": {tasks.keyed.module_path: {"idempotency_key": rule}}}
    with pytest.raises(ValueError, match=words):
        tasks.keyed.enqueue(7)
    assert not Job.objects.exists()


def test_long_keys_that_differ_at_the_end_are_different(db):
    tasks.keyed.enqueue("\0" + "x" * 10_000 + "a"), tasks.keyed.enqueue("\0" + "x" * 10_000 + "b")
    assert len(inline.claim(10)) == 2
