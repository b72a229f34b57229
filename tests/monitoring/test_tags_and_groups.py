from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured, PermissionDenied

from django_deadletter import enqueue_many, errors
from django_deadletter.models import DeadLetter, FailureGroup, Job, Tag
from django_deadletter.services import dismissing, roles
from django_deadletter.services.replay import starting
from django_deadletter.testing import run_jobs
from tests.support import inline, letters
from tests.testapp import tasks


def tag_with(settings, declared, tags, **more):
    settings.DEADLETTER = {"OVERRIDES": {declared.module_path: {"tags": tags}}, **more}


def test_tags_are_made_at_enqueue_and_show_no_secret(settings, db):
    rules = ["order:{order_id}", "card:{card:.3}", lambda note, **rest: [note, None, "order:7"]]
    tag_with(settings, tasks.with_secret, rules)
    calls = [
        {"order_id": 7, "card": "zebra", "note": "amy@example.com"},
        {"order_id": 8, "card": "x"},
    ]
    first, second = enqueue_many(tasks.with_secret, calls)
    names = Tag.objects.order_by("pk").values_list("name", flat=True)
    assert list(names.filter(job=first)) == ["a***@example.com", "card:[redacted]", "order:7"]
    assert list(names.filter(job=second)) == ["card:[redacted]", "order:7", "order:8"]


def test_a_group_that_comes_back_after_it_was_cleared_is_a_regression(settings, script):
    def die(version):
        settings.DEADLETTER = {"CODE_VERSION": version}
        script.append(errors.NotFound(reason=version))
        tasks.scripted.enqueue()
        run_jobs()
        return FailureGroup.objects.get()

    die("v1")
    assert die("v2").regressed_at is None
    dismissing.dismiss(
        letters.preview(*DeadLetter.objects.all()).selection, user=letters.person(), reason="x"
    )

    group = die("v3")

    assert (group.deaths, group.first_code_version, group.reason) == (3, "v1", "v3")
    assert abs(group.regressed_at - group.last_seen_at) < timedelta(seconds=5)


def test_overrides_on_a_job_hold_for_one_run(script):
    script += [errors.Transient()] * 2
    tasks.scripted.enqueue()
    Job.objects.update(overrides='{"max_attempts": 2}')
    inline.drain()
    assert list(Job.objects.values_list("state", "attempts", "overrides")) == [("dead", 2, "")]


def only_order_7(user, action):
    return {"replay": {"tags": ["order:7"]}, "dismiss": {"task": []}}.get(action)


def test_the_access_hook_narrows_a_permission(settings, script):
    tag_with(settings, tasks.keyed, "order:{order_id}", ACCESS=f"{__name__}.only_order_7")
    mine, other = (letters.dead(n, task=tasks.keyed) for n in (7, 8))
    user = letters.person()

    assert list(roles.within(user, roles.REPLAY, DeadLetter.objects.all())) == [mine]
    assert roles.within(user, roles.VIEW, Job.objects.all(), "pk").count() == 2
    with pytest.raises(PermissionDenied, match=f"dead letter {other.pk}"):
        starting.replay(letters.preview(other).selection, user=user, reason="x")
    assert starting.replay(letters.preview(mine).selection, user=user, reason="x").done
    with pytest.raises(ImproperlyConfigured, match="did you mean 'tasks'"):
        dismissing.dismiss(letters.preview(other).selection, user=user, reason="x")
