"""`deadletter import-q2`, and django-q2's own page of failures."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

from django.apps import apps
from django.contrib import admin
from django.contrib.messages.storage.cookie import CookieStorage
from django.db import connection
from django.utils import timezone

from django_deadletter.models import DeadLetter, Job
from tests.bridges.q2 import tasks
from tests.bridges.q2.test_cluster import theirs
from tests.bridges.q2.test_running import PAY, fail, fix_and_replay
from tests.support.letters import person, states


def fail_unbridged(q2, *args, stays_queued=False, **kwargs):
    from django_q.tasks import _sync

    task_id = q2.enqueue(*args, **kwargs)
    message = theirs("OrmQ").latest("pk")
    _sync(message.payload)
    if not stays_queued:
        message.delete()
    return task_id


def counts(deadletter, *flags):
    code, data = deadletter("import-q2", "--json", *flags)
    return code, data["imported"], data["known"], data["retrying"], len(data["left_out"])


def test_a_failure_is_imported_once_and_replayed_with_its_arguments_and_options(
    q2, deadletter, settings, caplog
):
    settings.DEADLETTER = {"OVERRIDES": {PAY: {"secret_args": ["pin"]}}}
    moment = datetime(2030, 1, 2, 3, tzinfo=UTC)
    when = [moment, date(2030, 1, 2), timedelta(1), Decimal("1.50"), UUID(int=5), {b"x"}]
    options = {"hook": "tests.bridges.q2.tasks.hook", "group": "shop", "pin": "sesame-1234"}
    task_id = fail_unbridged(q2, tasks.pay, 7, when, **options)
    theirs("Failure").update(attempt_count=3)
    assert (counts(deadletter, "--dry-run"), Job.objects.count()) == ((0, 1, 0, 0, 0), 0)
    assert [counts(deadletter), counts(deadletter)] == [(0, 1, 0, 0, 0), (0, 0, 1, 0, 0)]

    assert "is dead" not in caplog.text
    letter = DeadLetter.objects.get()
    assert (letter.error_type, letter.job.attempts) == ("builtins.ConnectionResetError", 3)
    assert letter.last_error.message == "the bank hung up on 7, with [redacted]"
    assert "in pay\n" in letter.last_error.traceback
    assert "sesame" not in letter.last_error.traceback
    assert fix_and_replay(q2, force=True) == [7]
    assert q2.workers.marks("paid")[0]["when"] == repr(when)
    assert q2.workers.marks("hook")[-1].items() >= {"success": True, "group": "shop"}.items()
    assert (theirs("Success").get().id, states(DeadLetter)) == (task_id, ["resolved"])


def test_what_the_bridge_has_seen_or_is_still_retried_is_not_imported(q2, deadletter):
    fail(q2, tasks.pay, 1)
    q2.enqueue(tasks.skips)
    q2.work()
    Job.objects.filter(state="skipped").delete()
    fail_unbridged(q2, tasks.pay, 2, stays_queued=True)
    assert (counts(deadletter), DeadLetter.objects.count()) == ((0, 0, 2, 1, 0), 1)


def test_a_failure_does_not_come_back_once_its_dead_letter_is_pruned(q2, deadletter, settings):
    fail_unbridged(q2, tasks.pay, 1)
    text = theirs("Failure").get().result
    counts(deadletter, "--dry-run")
    assert theirs("Failure").get().result == text
    assert [counts(deadletter), counts(deadletter)] == [(0, 1, 0, 0, 0), (0, 0, 1, 0, 0)]
    note = f"django-deadletter has this as job {Job.objects.get().pk}.\n"
    assert theirs("Failure").get().result == text + note

    settings.DEADLETTER = {"RETENTION": {"open_dead_letters": 60}}
    long_ago = timezone.now() - timedelta(hours=1)
    DeadLetter.objects.update(died_at=long_ago, state_changed_at=long_ago)
    deadletter("prune")
    assert (counts(deadletter), Job.objects.count()) == ((0, 0, 1, 0, 0), 0)


def test_a_broker_that_cannot_be_listed_leaves_recent_failures_alone(q2, deadletter):
    old = fail_unbridged(q2, tasks.pay, 1)
    fail_unbridged(q2, tasks.pay, 2)
    theirs("Failure").filter(pk=old).update(stopped=timezone.now() - timedelta(hours=1))
    q2.configure(orm=None, broker_class="django_q.brokers.orm.ORM")
    assert counts(deadletter) == (0, 1, 0, 1, 0)


def test_bad_rows_are_named_and_passed_and_no_pickle_is_run(q2, deadletter):
    from picklefield.fields import dbsafe_encode

    ids = sorted(fail_unbridged(q2, tasks.pay, number) for number in range(5))
    parcel = dbsafe_encode((tasks.Parcel(),), copy=False)
    changes = [("args", parcel), ("kwargs", "not a pickle"), ("func", "functools.partial(<f>)")]
    with connection.cursor() as cursor:
        for task_id, (column, value) in zip(ids, [*changes, ("result", parcel)], strict=False):
            cursor.execute(
                f"UPDATE django_q_task SET {column} = %s WHERE id = %s", [str(value), task_id]
            )
    code, output = deadletter("import-q2")
    assert (code, sorted(Job.objects.values_list("origin", flat=True))) == (3, ids[3:])
    assert f"{ids[0]}: it holds a tests.bridges.q2.tasks.unwrap, which is not plain" in output
    assert f"{ids[1]}: its pickle is damaged" in output
    assert f"{ids[2]}: its function was not stored as a dotted path" in output
    assert not q2.workers.marks("unpickled")


def test_a_row_with_a_model_instance_is_left_out(q2, deadletter):
    task_id = fail_unbridged(q2, tasks.pay, person("customer"))
    why = "it holds a model instance, which is not plain data"
    assert deadletter("import-q2", "--json")[1]["left_out"] == [{"id": task_id, "why": why}]


def test_without_the_bridge_it_says_what_to_install(deadletter):
    code, output = deadletter("import-q2")
    assert (code, "INSTALLED_APPS" in output) == (1, True)


def test_its_resubmit_action_leaves_dead_letters_to_us_and_needs_permission(q2, rf):
    from django_q.admin import FailAdmin

    captured = fail(q2, tasks.pay, 1).job.origin
    other = fail_unbridged(q2, tasks.pay, 2)
    page = FailAdmin(apps.get_model("django_q", "Failure"), admin.AdminSite())
    request = rf.post("/", {"action": "resubmit_task", "_selected_action": [captured, other]})
    request._messages, request._dont_enforce_csrf_checks = CookieStorage(request), True

    request.user = person("viewer", None)
    request.user.has_perm = lambda name: name == "django_q.view_failure"
    page.changelist_view(request)
    assert theirs("OrmQ").count() == 0
    request.user.has_perm = lambda name: True
    page.changelist_view(request)
    assert (theirs("Failure").get().id, theirs("OrmQ").get().args()) == (captured, (2,))
    assert "replayed under Dead letters: 1" in str(list(request._messages))
