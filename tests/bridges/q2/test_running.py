"""What the bridge does with each kind of package, with django-q2's loops in this process."""

import json
from functools import partial
from importlib import import_module

import pytest
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_deadletter.bridges import job_claim
from django_deadletter.maintenance import services
from django_deadletter.models import Attempt, DeadLetter, Job
from django_deadletter.services import redacted
from django_deadletter.services.edit import editing
from django_deadletter.testing import run_jobs
from tests.bridges import lifetime
from tests.bridges.q2 import tasks
from tests.bridges.q2.test_cluster import theirs
from tests.bridges.test_core import age, end_leases
from tests.support.letters import for_all, person, preview, replay, states, url

PAY = "tests.bridges.q2.tasks.pay"


def fail(q2, function=tasks.pay, *args, **kwargs):
    q2.enqueue(function, *args, ack_failure=True, **kwargs)
    q2.work()
    return DeadLetter.objects.latest("pk")


def send_replays(**options):
    replay(person(f"p{Job.objects.latest('attempts').attempts}", "supervisors"), **options)
    services.run_once()


def fix_and_replay(q2, **options):
    q2.workers.release("fix")
    send_replays(**options)
    q2.work()
    return [mark["order"] for mark in q2.workers.marks("paid")]


def test_a_replay_has_the_arguments_from_before_the_task_changed_them(q2):
    fail(q2, tasks.empty_then_pay, [1, 2])
    assert theirs("Failure").get().args == ([],)
    assert fix_and_replay(q2) == [[1, 2]]


def test_a_task_that_was_renamed_is_replayed_through_its_alias(q2, settings):
    fail(q2, "shop.old.pay", 7)
    settings.DEADLETTER = {"OVERRIDES": {PAY: {"aliases": ["shop.old.pay"]}}}
    assert fix_and_replay(q2, force=True) == [7]


def test_partials_methods_and_callable_objects_are_named_masked_and_replayed(q2, settings):
    secret = {"secret_args": ["pin"]}
    settings.DEADLETTER = {"OVERRIDES": {PAY: secret, "tests.bridges.q2.tasks.Till.pay": secret}}
    letters = [
        fail(q2, partial(tasks.pay, 1, pin="sesame-1234")),
        fail(q2, tasks.Till().pay, 2, "sesame-1234"),
        fail(q2, tasks.Till(), 3),
    ]
    names = [letter.task.partition("tasks.")[2] for letter in letters]
    assert names == ["pay", "Till.pay", "Till.__call__"]
    stored = [[*Job.objects.values()], [[*x.job.history.values()] for x in letters]]
    assert "sesame" not in json.dumps(stored, default=str)
    assert not [m for m in checks.run_checks() if "deadletter" in m.id and not m.is_silenced()]
    assert sorted(fix_and_replay(q2)) == [1, 2, 3]


def test_a_secret_is_hidden_where_its_position_is_not_known(q2, settings):
    names = ["shop.old.pay", "tests.bridges.q2.tasks.pay_anyhow", "tests.bridges.q2.tasks.Till.pay"]
    settings.DEADLETTER = {"OVERRIDES": {name: {"secret_args": ["pin"]} for name in names}}
    fail(q2, names[0], 1, None, "sesame-1234")
    fail(q2, names[1], 2, None, "sesame-1234")
    fail(q2, names[2], 3, "sesame-1234")  # One is missing, so each has another's name.
    assert "sesame" not in str([*Job.objects.values(), *Attempt.objects.values()])
    settings.DEADLETTER = {"OVERRIDES": {PAY: {"aliases": names[:1]}}}
    assert sorted(fix_and_replay(q2, force=True)) == [1, 2]


def test_a_dead_letter_can_be_exported_rekeyed_erased_and_pruned(q2, deadletter, client, settings):
    settings.DEADLETTER = {"OVERRIDES": {PAY: {"secret_args": ["pin"], "tags": "order:{order}"}}}
    for order in lifetime.NAME, 2:
        fail(q2, tasks.pay, order, pin=lifetime.SECRET, task_name=f"for {order}")
    lifetime.export_rekey_erase_and_prune(deadletter, client, settings, lambda: fix_and_replay(q2))
    assert lifetime.NAME in theirs("Failure").get().args  # As the docs warn.
    assert deadletter("import-q2", "--json")[1]["imported"] == 0


def test_a_function_with_no_signature_runs_and_one_that_is_gone_is_blocked(q2):
    q2.enqueue("builtins.max", 1, 2)
    assert fail(q2, "tests.bridges.q2.tasks.gone").category == "unknown_task"
    assert (theirs("Success").get().result, states(Job)) == (2, ["succeeded", "dead"])
    assert [verdict.cause for verdict in preview().verdicts] == ["task_gone"]


def test_a_chain_waits_at_a_failure_and_goes_on_once_after_the_replay(q2):
    import_module("django_q.tasks").async_chain([(PAY, (1,)), (tasks.note, ("next",))])
    for _ in range(5):
        q2.work()
    assert (Job.objects.get().attempts, states(DeadLetter)) == (5, ["open"])
    fix_and_replay(q2)
    q2.work()
    assert (len(q2.workers.marks("next")), theirs("OrmQ").count()) == (1, 0)


def test_our_own_errors_end_a_task_without_redelivery(q2):
    q2.enqueue(tasks.refuses)
    q2.enqueue(tasks.skips)
    q2.work()
    assert (states(Job), theirs("OrmQ").count()) == (["dead", "skipped"], 0)


def test_effects_keys_and_side_effects_come_from_overrides(q2, settings, admin_client):
    options = {"idempotency_key": "{order}", "side_effects": ["charges a card"]}
    settings.DEADLETTER = {"OVERRIDES": {"tests.bridges.q2.tasks.charge_then_pay": options}}
    fail(q2, tasks.charge_then_pay, 7)
    assert "charges a card" in admin_client.get(for_all("replay")).text
    fix_and_replay(q2)
    q2.enqueue(tasks.charge_then_pay, 7)
    q2.work()
    assert [len(q2.workers.marks(name)) for name in ("charged", "paid")] == [1, 1]
    assert (states(Job), theirs("OrmQ").count()) == (["succeeded", "skipped"], 0)


def test_a_key_holds_across_both_queues_while_a_task_moves_over(q2):
    q2.enqueue(tasks.greet, "alex")
    q2.work()
    tasks.greet_later.enqueue("alex")
    run_jobs()
    assert (states(Job), len(q2.workers.marks("greeted"))) == (["succeeded", "skipped"], 1)


def test_a_replay_that_fails_is_retried_by_the_outbox_within_the_same_bound(q2, settings):
    settings.DEADLETTER = {"Q2_MAX_DELIVERIES": 2}
    q2.enqueue(tasks.pay, 1)
    q2.work(), q2.work()
    send_replays()
    q2.work()
    assert (states(Job), theirs("OrmQ").count()) == (["scheduled"], 0)
    age(61, "run_at")
    services.run_once()
    q2.work()
    assert (Job.objects.get().attempts, states(DeadLetter)) == (4, ["open"])


def test_a_late_redelivery_does_not_undo_an_edit(q2):
    q2.enqueue(tasks.pay, 1, ack_failure=True)
    original = theirs("OrmQ").get()
    q2.work()
    letter, user = DeadLetter.objects.get(), person("editor", "supervisors")
    editing.edit(editing.Edit(letter.pk, letter.revision, {"order": 2}), user=user, reason="typo")
    original.save()
    assert fix_and_replay(q2) == [2]


def test_a_cluster_that_was_killed_whole_is_found_by_its_lease(q2):
    from django_deadletter.bridges.q2.running import PackageRun

    q2.enqueue(tasks.pay, 1)
    package = theirs("OrmQ").get().task | {"ack_id": None, "cluster": "default"}
    run = PackageRun(package, None, print, print)
    assert run.begin()
    q2.work()  # A redelivery while it runs is left for later.
    assert (Job.objects.get().attempts, theirs("OrmQ").count()) == (1, 1)
    end_leases()
    services.run_once()
    run.delivery.succeed()
    assert DeadLetter.objects.get().category == "worker_lost"


def test_a_message_with_a_wrong_signature_is_kept_and_only_opened_with_its_key(q2, settings):
    q2.workers.release("fix")
    conf = import_module("django_q.conf").Conf
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conf, "SECRET_KEY", "the old key")
        q2.enqueue(tasks.pay, 1, tasks.Parcel())
    q2.work()
    letter = DeadLetter.objects.get()
    assert (letter.reason, theirs("OrmQ").count()) == ("bad_signature", 0)
    assert redacted.arguments_of(letter.job, 1000) == {"message": "[redacted]"}
    assert (fix_and_replay(q2), states(DeadLetter)) == ([], ["open"])
    assert not q2.workers.marks("unpickled")

    settings.SECRET_KEY_FALLBACKS = ["the old key"]
    fix_and_replay(q2)
    q2.work()
    assert [mark["when"] for mark in q2.workers.marks("paid")] == ["parcel"]


def test_only_a_cluster_unpickles_a_replay_and_one_that_cannot_reopens_it(q2, admin_client):
    q2.workers.release("fix")
    letter = fail(q2, "tests.bridges.q2.tasks.refuses", tasks.Parcel())
    (q2.workers.folder / "fix.released").unlink()
    before = q2.workers.marks("unpickled")
    for page in url("deadletter_change", letter.pk), for_all("replay"):
        assert admin_client.get(page).status_code == 200
    send_replays(force=True)
    assert q2.workers.marks("unpickled") == before
    for _ in range(5):
        q2.work()
        age(61, "run_at")
        services.run_once()
    assert (states(DeadLetter), DeadLetter.objects.get().reason) == (["open"], "cannot_unpickle")


def test_a_cluster_without_the_bridge_cannot_run_a_replay(q2):
    from django_q.tasks import _sync

    fail(q2, tasks.pay, 1)
    q2.workers.release("fix")
    send_replays()
    _sync(theirs("OrmQ").get().payload)
    assert "is_missing_from_INSTALLED_APPS" in theirs("Failure").first().result
    assert (q2.workers.marks("paid"), states(Job)) == ([], ["queued"])


def test_receivers_still_see_the_function_and_may_change_its_arguments(q2):
    from django_q.signals import post_execute, pre_execute

    seen = []

    def receiver(task, func=None, **kwargs):
        seen.append((task["func"], getattr(func, "__name__", None)))
        task["kwargs"].pop("trace", None)

    pre_execute.connect(receiver), post_execute.connect(receiver)
    q2.enqueue(tasks.note, "ran", trace="t1")
    q2.work()
    assert seen == [("tests.bridges.q2.tasks.note", "note"), (tasks.note, None)]
    assert states(Job) == ["succeeded"]


@pytest.mark.parametrize("where", ["__init__", "claim_at_start", "record"])
def test_a_fault_in_the_bridge_stops_no_process_and_loses_no_task(q2, monkeypatch, caplog, where):
    def broken(hold, *args):
        if where == "record":
            hold.release()
        raise ZeroDivisionError("a fault of ours")

    monkeypatch.setattr(job_claim.JobClaim, where, broken)
    q2.enqueue(tasks.note, tasks.Parcel())
    q2.enqueue(tasks.pay, 1, ack_failure=where != "__init__")
    q2.enqueue(tasks.note, "ran")
    q2.work()
    # With no delivery, a task would have neither its keys nor a record of its effects.
    runs, error = (0, "It was not run") if where == "__init__" else (1, "the bank hung up")
    assert error in theirs("Failure").get(func=PAY).result
    assert (theirs("Success").count(), len(q2.workers.marks("ran"))) == (runs, runs)
    is_queued = any(row.task.get("func") is tasks.pay for row in theirs("OrmQ").all())
    assert is_queued != DeadLetter.objects.filter(task=PAY).exists()
    ours = "".join(r.getMessage() for r in caplog.records if r.name == "django_deadletter")
    assert ("a fault of ours" in ours, "the bank hung up" in ours) == (True, False)


def test_a_wrong_set_up_is_named(q2, settings, monkeypatch):
    q2.configure(sync=True)
    monkeypatch.setattr("django_q.VERSION", (1, 9, 0))
    found = [m.id for m in checks.run_checks() if "deadletter" in m.id and not m.is_silenced()]
    assert found == ["django_deadletter.E004", "django_deadletter.W005"]
    monkeypatch.setattr(apps, "is_installed", lambda name: name != "django_q")
    with pytest.raises(ImproperlyConfigured, match='"django_q" in INSTALLED_APPS'):
        apps.get_app_config("django_deadletter_q2").ready()
