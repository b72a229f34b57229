import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group, Permission
from django.core.exceptions import PermissionDenied
from django.core.management import call_command
from django.core.signing import BadSignature
from django.db import IntegrityError, connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from django_deadletter import errors
from django_deadletter.models import AuditEvent, AuditSubject, DeadLetter, Job, Replay, ReplayItem
from django_deadletter.services import dismissing, selection
from django_deadletter.services.exceptions import BadReason
from django_deadletter.services.replay import driver, starting
from django_deadletter.store import audit
from tests.support import inline
from tests.support.letters import dead, many_dead, outage, person, preview, replay, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


@pytest.fixture
def operator(db):
    return person()


def causes(*letters):
    return [(verdict.cause, verdict.other_job) for verdict in preview(*letters).verdicts]


# Verdicts


@pytest.mark.parametrize("category", errors.Category.values)
def test_only_a_retryable_error_is_ready_without_a_choice(category):
    dead()
    DeadLetter.objects.update(category=category)
    expected = "ready" if category in errors.RETRYABLE else "needs_choice"
    assert preview().verdicts[0].kind == expected


def test_a_key_that_has_succeeded_blocks_even_after_that_job_is_deleted(script):
    letter = dead(7, task=tasks.keyed)
    script.append("ok")
    newer = int(tasks.keyed.enqueue(7).id)
    inline.drain()
    Job.objects.filter(pk=newer).delete()
    assert causes(letter) == [("key_succeeded", newer)]


@pytest.mark.parametrize("claimed", [False, True])
def test_a_key_that_a_newer_job_holds_or_waits_with_blocks_and_names_that_job(claimed):
    letter = dead(7, task=tasks.keyed)
    newer = int(tasks.keyed.enqueue(7).id)
    if claimed:
        inline.claim()
    assert causes(letter) == [("key_in_use", newer)]


def test_a_key_belongs_to_its_task_and_to_the_names_in_its_scope(script, settings):
    letter = dead(7, task=tasks.keyed_too)
    script.append("ok")
    tasks.keyed.enqueue(7)
    assert causes(letter) == [(None, None)]
    inline.drain()
    assert causes(letter) == [(None, None)]

    aliases = {"aliases": [tasks.keyed.module_path]}
    settings.DEADLETTER = {"OVERRIDES": {tasks.keyed_too.module_path: aliases}}
    renamed = dead(8, task=tasks.keyed_too)
    script.append("ok")
    other = int(tasks.keyed.enqueue(8).id)
    inline.drain()
    assert causes(renamed) == [("key_succeeded", other)]


def test_of_dead_letters_with_one_key_the_newest_ready_one_is_replayed():
    older, newer = dead(7, task=tasks.keyed), dead(7, task=tasks.keyed)
    dead(7, task=tasks.keyed, error=errors.NotFound())
    repeated = ("key_repeated", newer.job_id)
    assert causes() == [repeated, (None, None), repeated]
    assert causes(older) == [(None, None)]


def test_a_task_that_is_gone_blocks():
    dead()
    DeadLetter.objects.update(task="tests.testapp.tasks.deleted")
    assert causes() == [("task_gone", None)]


def test_a_dead_letter_that_is_not_open_blocks_and_says_who_closed_it(operator):
    dead()
    dismissing.dismiss(preview().selection, user=operator, reason="obsolete")
    (verdict,) = preview().verdicts
    assert (verdict.cause, verdict.detail) == ("not_open", "Dismissed by operator")


@pytest.mark.parametrize(
    ("side_effects", "risk"),
    [
        (None, "side effects unknown"),
        ([], "no side effects"),
        (["charges a card", "sends an email"], "may repeat: charges a card, sends an email"),
    ],
)
def test_the_preview_names_the_risk(policy, side_effects, risk):
    policy(side_effects=side_effects)
    dead()
    assert [task.risk for task in preview().tasks] == [risk]


def test_a_preview_only_reads_and_its_queries_do_not_grow_with_the_rows():
    def statements():
        with CaptureQueriesContext(connection) as queries:
            preview()
        return [query["sql"].split()[0] for query in queries]

    dead(0, task=tasks.keyed), dead(0, task=tasks.keyed)
    few = statements()
    for order in range(30):
        dead(order // 2, task=tasks.keyed)
    assert statements() == few
    assert set(few) == {"SELECT"}


# Confirming


def test_a_replayed_job_keeps_its_id_key_and_history_and_success_resolves_it(operator, script):
    letter = dead(7, task=tasks.keyed)
    replay(operator, now=False)
    assert (states(Job), states(DeadLetter)) == (["queued"], ["replaying"])

    script.append("ok")
    inline.drain()
    job = Job.objects.get()
    assert (job.pk, job.idempotency_key, job.state) == (letter.job_id, "order:7", "succeeded")
    assert (job.attempts, job.history.count()) == (2, 1)
    assert (states(DeadLetter), states(ReplayItem)) == (["resolved"], ["succeeded"])


def test_a_replay_days_later_has_a_fresh_budget_and_window(operator, policy, script):
    policy(max_attempts=2)
    script[:] = [errors.Transient()] * 3 + ["ok"]
    tasks.scripted.enqueue()
    inline.drain()
    Job.objects.update(window_since=F("window_since") - timedelta(days=3))

    replay(operator)
    inline.drain()
    job = Job.objects.get()
    assert (job.state, job.attempts, job.history.count()) == ("succeeded", 4, 3)


def test_the_time_out_of_the_running_code_applies_to_a_replay(operator, policy, monkeypatch):
    allowed = []
    monkeypatch.setattr(inline.Host, "allow", lambda self, seconds: allowed.append(seconds))
    policy(timeout=1, max_attempts=1)
    dead(error=errors.Timeout())
    policy(timeout=60)
    replay(operator)
    tasks.script.append("ok")
    inline.drain()
    assert allowed == [1, 60]


def test_only_force_replays_an_error_that_is_not_retryable_and_the_log_says_so(operator):
    dead(error=errors.InvalidInput())
    assert [verdict.cause for verdict in replay(operator).left_out] == ["not_retryable"]
    assert not AuditEvent.objects.exists()
    assert replay(operator, force=True).event.details["forced"] == 1


def test_force_does_not_lift_a_block_that_arose_after_the_preview(operator):
    dead(7, task=tasks.keyed, error=errors.InvalidInput())
    previewed = preview().selection
    tasks.keyed.enqueue(7)
    receipt = starting.replay(previewed, user=operator, reason="fixed", force=True)
    assert [verdict.cause for verdict in receipt.left_out] == ["key_in_use"]
    assert (states(DeadLetter), Replay.objects.count()) == (["open"], 0)


def test_a_dead_letter_that_arrives_after_the_preview_is_not_swept_in(operator):
    many_dead(2)
    previewed = preview().selection
    dead()
    starting.replay(previewed, user=operator, reason="fixed")
    assert states(DeadLetter) == ["replaying", "replaying", "open"]


def test_an_old_preview_does_nothing_even_after_its_replay_failed_again(operator, script):
    dead()
    previewed = preview().selection
    starting.replay(previewed, user=operator, reason="first")
    script.append(outage())
    inline.drain()
    assert states(DeadLetter) == ["open"]

    other = person("other")
    for decide in (starting.replay, dismissing.dismiss):
        (verdict,) = decide(previewed, user=other, reason="again").left_out
        assert (verdict.cause, verdict.detail) == ("changed", "Replayed by operator")
    assert (Job.objects.get().replays, AuditEvent.objects.count()) == (1, 1)


@pytest.mark.parametrize("count", [1, 20])
def test_operators_who_confirm_at_once_act_once_and_the_others_learn_who(transactional_db, count):
    many_dead(count)
    previewed = preview().selection
    users = [person(f"operator{number}") for number in range(4)]
    barrier = threading.Barrier(len(users))

    def confirm(user, decide):
        try:
            barrier.wait()
            return decide(previewed, user=user, reason="mine")
        finally:
            connection.close()

    with ThreadPoolExecutor(len(users)) as pool:
        receipts = list(pool.map(confirm, users, [starting.replay] * 3 + [dismissing.dismiss]))
    assert sorted(len(receipt.done) for receipt in receipts) == [0, 0, 0, count]
    told = [verdict.event for receipt in receipts for verdict in receipt.left_out]
    assert told == [AuditEvent.objects.get()] * 3 * count


@pytest.mark.sqlite
def test_more_dead_letters_than_sqlite_has_variables_are_replayed(operator, settings):
    settings.DEADLETTER = {"POLICY": {"replay_rate": 1000}, "REPLAY_CANARY": 120}
    many_dead(120)
    usual = connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 100)
    try:
        previewed = preview().selection
        starting.replay(previewed, user=operator, reason="fixed", now=True)
        assert len(starting.review(previewed).blocked) == 120
        assert driver.drive() == 120
    finally:
        connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, usual)


def test_a_signed_selection_is_small_and_fits_only_its_action():
    chosen = {letter: letter % 2 for letter in range(10**9, 10**9 + 100_000)}
    signed = selection.sign(chosen, "replay")
    assert len(signed) < 2000
    assert selection.unsign(signed, "replay") == chosen
    with pytest.raises(BadSignature):
        selection.unsign(signed, "dismiss")


# Permissions and reasons


@pytest.mark.parametrize("decide", [starting.replay, dismissing.dismiss])
def test_viewers_and_inactive_users_may_not_decide(decide):
    dead()
    inactive = person("inactive")
    inactive.is_active, inactive.has_perm = False, lambda permission: True
    for user in (person("viewer", "viewers"), inactive):
        with pytest.raises(PermissionDenied):
            decide(preview().selection, user=user, reason="because")
    assert states(DeadLetter) == ["open"]


def test_a_bulk_replay_needs_its_own_permission():
    first, _ = dead(), dead()
    user = person(group=None, permissions=["replay_deadletter"])
    with pytest.raises(PermissionDenied, match="bulk_replay_deadletter"):
        replay(user)
    assert replay(user, first).done


@pytest.mark.parametrize("decide", [starting.replay, dismissing.dismiss])
@pytest.mark.parametrize("reason", ["", " \n", "\0\u200b", "long " * 500])
def test_a_missing_or_endless_reason_is_refused(operator, decide, reason):
    dead()
    with pytest.raises(BadReason):
        decide(preview().selection, user=operator, reason=reason)
    assert states(DeadLetter) == ["open"]


def test_a_reason_is_stored_without_nul_or_secrets(operator):
    dead()
    replay(operator, reason="a\0b \ud800\r\nnow uses https://shop:hunter2secret@example.com/")
    reason = AuditEvent.objects.get().reason
    assert reason.startswith("a\\x00b \\ud800\nnow uses")
    assert "hunter2secret" not in reason
    assert Replay.objects.get().reason == reason


def test_migrate_makes_three_groups_and_keeps_what_a_project_added():
    def granted(name):
        group = Group.objects.get(name=f"Dead letter {name}")
        return set(group.permissions.values_list("codename", flat=True))

    viewers = Group.objects.get(name="Dead letter viewers")
    viewers.permissions.set(Permission.objects.filter(codename="view_user"))
    call_command("migrate", verbosity=0)

    view = {"view_deadletter", "view_job", "view_replay", "view_auditevent"}
    act = {
        "replay_deadletter",
        "bulk_replay_deadletter",
        "dismiss_deadletter",
        "control_deadletter",
    }
    assert granted("viewers") == view | {"view_user"}
    assert granted("operators") == view | act
    assert granted("supervisors") >= view | act


# The audit log


@pytest.mark.parametrize("decide", [starting.replay, dismissing.dismiss])
def test_nothing_changes_if_the_audit_entry_cannot_be_written(operator, monkeypatch, decide):
    dead()
    monkeypatch.setattr(audit, "record", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        decide(preview().selection, user=operator, reason="fixed")
    assert (states(Job), states(DeadLetter), states(ReplayItem)) == (["dead"], ["open"], [])


def test_the_audit_log_outlives_the_user_and_the_job(operator):
    letter = dead()
    dismissing.dismiss(preview().selection, user=operator, reason="obsolete")
    for model in (type(operator), DeadLetter, Job):
        model.objects.all().delete()
    event = AuditEvent.objects.get(subjects__job_id=letter.job_id, subjects__letter_id=letter.pk)
    assert (event.actor, event.action, event.reason) == ("operator", "dismiss", "obsolete")


def test_the_database_keeps_a_dead_letter_in_one_replay_at_a_time(operator):
    letter = dead()
    item = {"replay": replay(operator, letter).replay, "letter": letter}
    for _ in range(2):
        ReplayItem.objects.create(**item, state="failed_same")
    with pytest.raises(IntegrityError), transaction.atomic():
        ReplayItem.objects.create(**item, state="waiting")


@pytest.mark.parametrize("model", [AuditEvent, AuditSubject])
def test_the_audit_log_cannot_be_changed_or_deleted(operator, model):
    dead()
    replay(operator)
    row, rows = model.objects.get(), model.objects.all()
    for change in (row.save, row.delete, rows.delete, lambda: rows.update(id=0)):
        with pytest.raises(TypeError, match="cannot be changed"):
            change()
