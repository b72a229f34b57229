"""Every URL of the console, by GET and by POST, against every role."""

import json
import re
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import transaction
from django.urls import get_resolver
from django.utils import timezone

from django_deadletter import effect, schedules
from django_deadletter.models import AuditEvent, DeadLetter, Effect, Key, Replay, Schedule
from django_deadletter.payloads import encryption
from django_deadletter.services import dismissing, pausing, roles
from tests.support import docs, doubts, undos
from tests.support.letters import dead, hidden_in, person, preview, replay, selection_in, url
from tests.testapp import tasks

ROOT = "/admin/django_deadletter/"
NOBODY = "nobody"
RANKS = ["staff", "viewers", "operators", "supervisors", NOBODY]

# The least role that gets past each URL, and its status then: by GET, and by POST.
READ = (("viewers", 200), ("viewers", 200))
DETAIL = (("viewers", 200), (NOBODY, None))
NEVER = ((NOBODY, None), (NOBODY, None))
OPERATE = (("operators", 200), ("operators", 302))
SUPERVISE = (("supervisors", 200), ("supervisors", 302))
# A GET only leads to the replay's page.
CONTROL_REPLAY = (("viewers", 302), ("operators", 302))
RULES = {
    "overview/": READ,
    "worker/": READ,
    "overview/*/": READ,
    "schedule/": READ,
    "schedule/new/": SUPERVISE,
    "schedule/*/change/": DETAIL,
    **{
        f"schedule/*/{name}/": SUPERVISE
        for name in ("edit", "switch-off", "switch-on", "run-now", "delete")
    },
    "taskactivity/": READ,
    "taskactivity/task/": READ,
    "deadletter/search/": READ,
    "deadletter/export/": READ,
    **{
        f"deadletter/{one}{name}/": SUPERVISE if name == "settle" else OPERATE
        for name in ("replay", "dismiss", "resolve", "reopen", "settle")
        for one in ("", "*/")
    },
    "deadletter/*/assign/": OPERATE,
    "deadletter/*/note/": OPERATE,
    "deadletter/*/undo/": OPERATE,
    "deadletter/*/supply-event/": SUPERVISE,
    "deadletter/*/edit/": SUPERVISE,
    "deadletter/*/correct/": SUPERVISE,
    "deadletter/*/renamed/": SUPERVISE,
    "deadletter/*/reveal/": (("supervisors", 200), ("supervisors", 200)),
    "pause/": READ,
    "pause/new/": OPERATE,
    "pause/*/resume/": OPERATE,
    "job/cancel/": OPERATE,
    "job/*/cancel/": OPERATE,
    "job/*/run-now/": OPERATE,
    "replay/*/approve/": (("viewers", 302), ("supervisors", 302)),
    "replay/*/pause/": CONTROL_REPLAY,
    "replay/*/resume/": CONTROL_REPLAY,
    "replay/*/cancel/": CONTROL_REPLAY,
    **{
        f"{model}/{page}": rule
        for model in ("deadletter", "job", "replay", "auditevent")
        for page, rule in {
            "": READ,
            "add/": NEVER,
            "*/change/": DETAIL,
            "*/delete/": NEVER,
            "*/history/": READ,
            # Django's redirect to "change/", which looks at nothing.
            "*/": (("staff", 302), ("staff", 302)),
        }.items()
    },
}


def routes(patterns=None, prefix="/"):
    for pattern in get_resolver().url_patterns if patterns is None else patterns:
        route = prefix + str(pattern.pattern)
        if hasattr(pattern, "url_patterns"):
            yield from routes(pattern.url_patterns, route)
        elif route.startswith(ROOT):
            yield re.sub("<.*?>", "*", route.removeprefix(ROOT))


def everything():
    models = apps.get_app_config("django_deadletter").get_models()
    return [list(model.objects.order_by("pk").values_list()) for model in models]


@pytest.fixture
def requests(script, admin_client, admin_user, settings):
    """For each route, its address and fields that work. Only the role can make them fail."""
    letter, closed, doubted = dead(n=1), dead(), doubts.in_doubt()
    dismissing.dismiss(preview(closed).selection, user=admin_user, reason="old")
    ids = {
        "worker": "",
        "overview": letter.fingerprint,
        "deadletter": letter.pk,
        "job": tasks.echo.using(run_after=timezone.now() + timedelta(days=1)).enqueue().id,
    }
    for move, state in ("approve", "awaiting_approval"), ("resume", "paused"), ("pause", "running"):
        ids[move] = ids["replay"] = replay(admin_user, dead(), dead()).replay.pk
        Replay.objects.filter(pk=ids[move]).update(state=state)
    ids["auditevent"] = AuditEvent.objects.latest("pk").pk
    pausing.pause(Key.Kind.QUEUE_PAUSE, "mail", user=admin_user, reason="a migration")
    paused = Key.objects.get(task="mail").pk

    settings.DEADLETTER = {"SCHEDULABLE_TASKS": [tasks.scripted.module_path]}
    for name in "schedule", "switch-on":
        schedules.set(name, tasks.scripted, cron="@daily")
        ids[name] = Schedule.objects.get(name=name).pk
    Schedule.objects.filter(name="switch-on").update(is_on=False)

    def signed(action, one):
        return {"selection": selection_in(admin_client.get(url(f"deadletter_{action}", one.pk)))}

    lacking = doubts.run(lambda: effect("charge", lambda key: object())["id"])
    correction = {"effect": Effect.objects.latest("pk").pk, "happened": "yes", "result": "{}"}
    renamed = doubts.in_doubt(name="old")
    DeadLetter.objects.filter(pk=renamed.pk).update(category="effect_changed")
    Effect.objects.filter(name="old").update(
        named_by=json.dumps({"literal": ["old"], "site": "gone:gone"}),
        successor=json.dumps({"name": "new", "name_digest": "new", "named_by": ""}),
    )
    special = {"correct": lacking.pk, "renamed": renamed.pk, "supply-event": undos.expired().pk}
    special["undo"] = undos.half_done().pk
    edit = {"letter": letter.pk, "revision": letter.revision, "arguments": {"n": 2}}
    acts = {
        **{action: signed(action, letter) for action in ("replay", "dismiss", "resolve")},
        "reopen": signed("reopen", closed),
        "settle": signed("settle", doubted) | {"happened": "yes"},
        "edit": {"edit": encryption.encrypt(json.dumps(edit))},
        "correct": correction | {"revision": lacking.revision},
        "renamed": signed("renamed", renamed) | {"answer": "new"},
        "cancel": {"selection": selection_in(admin_client.get(url("job_cancel", ids["job"])))},
        "undo": {
            "seen": hidden_in(admin_client.get(url("deadletter_undo", special["undo"])))["seen"]
        },
        "assign": {"owner": "billing"},
        "note": {"note": "looking"},
        "new": {"what": "queue:default"},
    }
    found = {}
    for route in set(routes()):
        model, last = route.split("/")[0], route.split("/")[-2]
        pk = ids.get(last if model == "replay" or last == "switch-on" else model, ids.get(model))
        pk = paused if model == "pause" else special.get(last, pk)
        fields = {"reason": "because", "post": "yes", **acts.get(last, {})}
        if model == "schedule":
            fields |= {"name": "new", "task": tasks.scripted.module_path, "cron": "@hourly"}
        query = f"?name={letter.task}" if last == "task" else ""
        scope = "?scope=list" if route == f"{model}/{last}/" and last in acts else ""
        found[route] = ROOT + route.replace("*", str(pk)) + query + scope, fields
    return found


def test_every_url_has_a_rule():
    assert set(routes()) == set(RULES)


@pytest.mark.parametrize("role", ["anonymous", "inactive", *RANKS[:-1]])
def test_a_role_gets_what_the_rules_say_and_a_refusal_changes_nothing(client, requests, role):
    if role != "anonymous":
        user = person("someone", {"staff": None, "inactive": "supervisors"}.get(role, role))
        client.force_login(user)
        user.is_active = role != "inactive"
        user.save()
    before, found, expected = everything(), {}, {}
    for route, (address, fields) in requests.items():
        for method, (least, status) in zip(("get", "post"), RULES[route], strict=True):
            with transaction.atomic():
                answer = client.post(address, fields) if method == "post" else client.get(address)
                to_login = answer.get("Location", "").startswith("/admin/login/")
                outcome = "login" if to_login else answer.status_code
                found[route, method] = outcome, everything() != before
                transaction.set_rollback(True)
            if role not in RANKS:
                expected[route, method] = "login", False
            elif RANKS.index(role) < RANKS.index(least):
                expected[route, method] = 403, False
            else:
                acts = method == "post" and least in ("operators", "supervisors")
                expected[route, method] = status, acts
    assert {key: (found[key], expected[key]) for key in found if found[key] != expected[key]} == {}


@pytest.mark.parametrize("action", ["replay", "dismiss", "resolve", "reopen", "settle"])
def test_a_viewer_cannot_run_an_action_of_the_list(client, script, action):
    client.force_login(person("viewer", "viewers"))
    fields = {"action": action, "_selected_action": dead().pk}
    assert client.post(url("deadletter_changelist"), fields).status_code == 403


def test_the_access_hook_in_the_docs_narrows_all_but_viewing(script, settings):
    settings.DEADLETTER = {"ACCESS": f"{docs.run('docs/operate/roles.md').__name__}.access"}
    payment, other = dead(), dead(7, task=tasks.keyed)
    DeadLetter.objects.filter(pk=payment.pk).update(task="shop.tasks.pay_order")
    user, letters = person(), DeadLetter.objects.order_by("pk")
    assert not roles.within(user, roles.REPLAY, letters)
    user.groups.create(name="Payments")
    assert list(roles.within(user, roles.REPLAY, letters)) == [payment]
    assert list(roles.within(user, roles.VIEW, letters)) == [payment, other]
