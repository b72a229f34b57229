"""Erasing one job's data."""

import pytest
from django.apps import apps
from django.core.exceptions import PermissionDenied

from django_deadletter import (
    current_job,
    effect,
    errors,
    gather,
    send_event,
    sleep,
    step,
    wait_for,
)
from django_deadletter.models import AuditEvent, DeadLetter, Effect, FailureGroup, Job
from django_deadletter.services import casework, dismissing, erasure
from django_deadletter.services.edit import editing
from django_deadletter.services.exceptions import Refused
from django_deadletter.services.replay import starting
from django_deadletter.store import counters
from django_deadletter.testing import run_jobs
from tests.support import doubts, inline
from tests.support.letters import dead, person, preview, replay, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("script")
NAME = "zebedee"


def tables_with(word):
    models = apps.get_app_config("django_deadletter").get_models()
    return {m.__name__ for m in models if word in repr(list(m.objects.values_list()))}


def erase(job_id, user):
    return erasure.erase(int(job_id), user=user, reason="request 12")


def fail():
    effect("lookup", lambda key: {"name": NAME})
    raise errors.InvalidInput(f"{NAME} is unknown")


def test_nothing_of_a_dead_job_is_left_in_any_table(settings, admin_user, admin_client):
    keys = dict.fromkeys(["ordering_key", "concurrency_key"], "{order_id}")
    options = {"tags": ["who:{note}"], "concurrency_limit": 1, **keys}
    settings.DEADLETTER = {"OVERRIDES": {"tests.testapp.tasks.keyed": options}}
    letter = doubts.run(fail, NAME, note=NAME, task=tasks.keyed)
    edit = editing.Edit(letter.pk, letter.revision, {"note": f"{NAME} jr"})
    editing.edit(edit, user=admin_user, reason="typo")
    Job.objects.update(metadata=f'"{NAME}"', checkpoint=f'"{NAME}"', secrets=f'{{"a": "{NAME}"}}')
    assert {"Job", "Attempt", "Tag", "Effect", "AuditEvent"} <= tables_with(NAME)

    event = erase(letter.job_id, admin_user)

    assert tables_with(NAME) == set()
    assert (event.actor, event.reason) == ("admin", "request 12")
    assert Effect.objects.get().state == "done"
    pages = [url("deadletter_change", letter.pk), url("job_change", letter.job_id)]
    assert all("was erased" in admin_client.get(page).text for page in pages)
    pages = [url("auditevent_change", entry.pk) for entry in AuditEvent.objects.all()]
    pages += [url("deadletter_group", letter.fingerprint), url("deadletter_reopen", letter.pk)]
    assert {admin_client.get(page).status_code for page in pages} == {200}
    result = tasks.keyed.get_result(str(letter.job_id))
    assert (result.status, result.args, result.attempts) == ("FAILED", [], 1)


def test_no_entry_keeps_data_in_its_name_or_value_and_none_is_repeated(
    flow, admin_user, admin_client
):
    done, ready = [], []

    @flow
    def keyed(n):
        effect("charge", done.append)
        effect(f"notify:{NAME}", done.append)
        step(f"save:{NAME}", lambda: done.append("step") or NAME)
        sleep(f"after {NAME}", 0)
        wait_for(f"paid:{NAME}", timeout=60)
        counts = gather(f"all of {NAME}", lambda: done.append("gather"))
        if not ready:
            current_job().set_progress(1, note=NAME)
            raise errors.InvalidInput("not yet")
        return counts.failed

    send_event(f"paid:{NAME}", NAME)
    first = keyed.enqueue(7)
    run_jobs()
    assert {"Effect", "Event", "JobProgress"} <= tables_with(NAME)
    erase(first.id, admin_user)
    assert tables_with(NAME) == set()
    names = list(Effect.objects.order_by("pk").values_list("name", flat=True))
    assert names[0] == "charge" and names[1].startswith("notify:") and len(set(names)) == 6
    assert admin_client.get(url("job_change", first.id)).status_code == 200
    ready.append(keyed.enqueue(7))
    assert (run_jobs()[0].return_value, len(done)) == (0, 4)


def test_the_audit_log_loses_the_name_of_a_settled_effect(admin_user):
    letter = doubts.in_doubt(name=f"call {NAME}")
    doubts.settle(admin_user, name=f"call {NAME}")
    assert "AuditEvent" in tables_with(NAME)
    erase(letter.job_id, admin_user)
    assert tables_with(NAME) == set()


def test_a_success_is_remembered_and_its_key_still_counts(script, admin_user, admin_client):
    script.append(NAME)
    first = tasks.keyed.enqueue(NAME)
    inline.drain()
    event = erase(first.id, admin_user)
    assert tables_with(NAME) == set()
    first.refresh()
    assert first.status == "SUCCESSFUL"
    with pytest.raises(ValueError, match="erased"):
        _ = first.return_value
    assert admin_client.get(url("auditevent_change", event.pk)).status_code == 200
    assert "Erased by admin" in admin_client.get(url("job_change", first.id)).text
    second = tasks.keyed.enqueue(NAME)
    inline.drain()
    assert Job.objects.get(pk=second.id).duplicate_of == int(first.id)


def test_an_erased_job_can_never_be_replayed_or_reopened(admin_user):
    letter, closed = dead(), dead()
    dismissing.dismiss(preview(closed).selection, user=admin_user, reason="old")
    to_replay = preview(letter).selection
    to_reopen = casework.preview_reopening(DeadLetter.objects.all()).selection
    erase(letter.job_id, admin_user), erase(closed.job_id, admin_user)
    assert starting.replay(to_replay, user=admin_user, reason="go", force=True).done == []
    assert casework.reopen(to_reopen, user=admin_user, reason="go").done == []
    assert [v.cause for v in casework.preview_reopening(DeadLetter.objects.all()).verdicts] == [
        "erased"
    ] * 2
    assert preview().ready == []


def test_another_job_of_the_group_keeps_its_text(admin_user):
    one, other = (dead(error=errors.InvalidInput("bad", reason=name)) for name in ("a", "b"))
    erase(one.job_id, admin_user)
    assert FailureGroup.objects.get().reason == DeadLetter.objects.get(pk=other.pk).reason == "b"
    counted = counters.of(counters.totals(), "dead_letters")
    assert {series[-1]: amount for series, amount in counted.items()} == {"other": 1, "b": 1}
    erase(other.job_id, admin_user)
    assert FailureGroup.objects.get().reason == "[erased]"


def test_a_job_that_may_still_run_or_whose_effects_are_needed_is_refused(admin_user):
    replaying, shares = dead(), doubts.run(fail, 1, task=tasks.keyed)
    replay(admin_user, replaying, dead(), now=False)
    refusals = {
        tasks.keyed.enqueue(1).id: "has not finished. Wait",
        replaying.job_id: "A replay has",
        shares.job_id: "needs its effects",
        10**9: "There is no job",
    }
    for job_id, text in refusals.items():
        with pytest.raises(Refused, match=text):
            erase(job_id, admin_user)
    assert not Job.objects.exclude(erased_at=None).exists()


def nothing(user, action):
    return {} if action == "erase" else None


def test_it_takes_a_reason_the_permission_and_access_to_the_job(settings, admin_user):
    job_id = dead().job_id
    with pytest.raises(Refused, match="Give a reason"):
        erasure.erase(job_id, user=admin_user, reason=" ")
    with pytest.raises(PermissionDenied, match="erase_deadletter"):
        erase(job_id, person())
    settings.DEADLETTER = {"ACCESS": f"{__name__}.nothing"}
    with pytest.raises(PermissionDenied, match="may not"):
        erase(job_id, admin_user)
    assert not AuditEvent.objects.exists()


def test_the_command_previews_until_it_is_told_yes(deadletter):
    letter, _ = dead(NAME), person("boss", "supervisors")
    code, output = deadletter("erase", letter.job_id)
    assert code == 0 and "This was a preview" in output and "is dismissed" in output
    assert deadletter("erase", letter.job_id, "--yes")[0] == 2
    assert "Job" in tables_with(NAME)
    code, data = deadletter(
        "erase", letter.job_id, "--yes", "--as=boss", "--reason=asked", "--json"
    )
    assert (code, data["erased"], tables_with(NAME)) == (0, True, set())
    assert deadletter("show", letter.pk)[0] == deadletter("export", "--state", "all")[0] == 0


def test_effects_that_another_dead_job_needs_are_not_erased(admin_user):
    first, second = (doubts.run(fail, 7, task=tasks.keyed) for _ in range(2))
    with pytest.raises(Refused, match=f"Job {second.job_id} has the same key"):
        erase(first.job_id, admin_user)
    assert NAME in Effect.objects.get().result
    dismissing.dismiss({second.pk: second.revision}, user=admin_user, reason="not wanted")
    erase(first.job_id, admin_user)
    assert Effect.objects.get().result == ""
