"""System checks. None of these tests may use the database, so none of the checks does."""

import pytest
from django.core import checks

from django_deadletter.policy.definitions import OPTIONS_ATTRIBUTE
from django_deadletter.store import db
from tests.testapp import tasks


def messages(**options):
    found = [m for m in checks.run_checks(databases=[], **options) if not m.is_silenced()]
    return [(m.id[-4:], f"{m.msg} {m.hint}") for m in found if m.id.startswith("django_deadletter")]


def test_right_settings_get_no_message(settings):
    assert messages() == []
    settings.DEADLETTER = {
        "ACCESS": "tests.testapp.tasks.undecorated",
        "TASK_MODULES": ["tests.testapp.worker_tasks"],
        "OVERRIDES": {tasks.keyed.module_path: {"secret_args": ["note"]}},
    }
    assert messages() == []


def test_every_wrong_setting_is_reported_at_once(settings):
    settings.DEADLETTER = {
        "LEASES": 30,
        "POLL_INTERVAL": "often",
        "POLICY": {"max_attempt": 3, "classify": "tests.nowhere.classify"},
        "OVERRIDES": {"a.b": {"timeout": 0}, "a.c": 5},
        "ACCESS": "tests.testapp.tasks.nothing",
        "MIDDLEWARE": ["tests.nowhere.One", "two"],
        "TASK_MODULES": ["tests.nowhere"],
    }
    expected = [
        "did you mean 'LEASE'?",
        "POLL_INTERVAL: expected seconds",
        "did you mean 'max_attempts'?",
        '["POLICY"]: classify: No module',
        '["a.b"]: timeout',
        '["a.c"]: expected a dictionary',
        '["ACCESS"]',
        '["MIDDLEWARE"]: No module',
        '["MIDDLEWARE"]: two',
        "no module 'tests.nowhere'",
    ]
    for (id_, text), part in zip(messages(), expected, strict=True):
        assert id_ == "E001" and part in text


@pytest.mark.parametrize(
    ("given", "part"),
    [
        (({"ENCRYPTION_KEYS": ["hunter2"]},), "got a tuple"),
        ({"ENCRYPTION_KEYS": "hunter2"}, "expected a list"),
        ({"MIDDLEWARE": ["builtins.object"]}, "neither capture() nor wrap()"),
        ({"MIDDLEWARE": ["builtins.len"]}, "TypeError"),
    ],
)
def test_a_wrong_setting_is_named_without_its_secret(settings, given, part):
    settings.DEADLETTER = given
    [(_, text)] = messages()
    assert part in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("name", "options", "meant"),
    [
        ("tests.testapp.tasks.ecko", {}, "tests.testapp.tasks.echo"),
        ("tests.gone.old_name", {}, "tests.testapp.tasks.renamed"),
        ("tests.testapp.tasks.keyed", {"secret_args": ["notes"]}, "note"),
    ],
)
def test_an_override_that_would_do_nothing_is_a_warning(settings, name, options, meant):
    settings.DEADLETTER = {"OVERRIDES": {name: options}}
    [(id_, text)] = messages()
    assert id_ == "W001" and f"did you mean {meant!r}?" in text
    assert messages(tags=["django_deadletter"]) == [], "A supervisor must not load tasks."


@pytest.mark.parametrize(("place", "expected"), [(0, "W002"), (100, "W003")])
def test_two_runworker_commands_are_a_warning(settings, tmp_path, monkeypatch, place, expected):
    app = f"sockets{place}"
    (commands := tmp_path / app / "management" / "commands").mkdir(parents=True)
    (commands / "runworker.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    installed = settings.INSTALLED_APPS
    settings.INSTALLED_APPS = [*installed[:place], app, *installed[place:]]
    [(id_, text)] = messages()
    assert id_ == expected and app in text and "deadletter worker" in text


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"POLICY": {"uses": ["strpe"]}}, "unknown service 'strpe' (did you mean 'stripe'?)"),
        ({"OVERRIDES": {"a.b": {"uses": ["Stripe "]}}}, "did you mean 'stripe'?"),
        ({"POLICY": {"uses": "stripe"}}, "expected a list of strings"),
        ({"SERVICES": {"stripe": {"rate": "1/s"}}}, "stripe: unknown option 'rate'"),
        ({"SERVICES": {"stripe": {"rate_limit": "often"}}}, "stripe: rate_limit: expected starts"),
        ({"SERVICES": {"my bank": {}}}, "expected a name of letters"),
    ],
)
def test_a_wrong_service_is_an_error(settings, given, words):
    settings.DEADLETTER = {"SERVICES": {"stripe": {}}, **given}
    ((code, text),) = messages()
    assert code == "E001" and words in text


def test_a_task_that_uses_an_unknown_service_is_an_error(settings, monkeypatch):
    monkeypatch.setitem(getattr(tasks.echo.func, OPTIONS_ATTRIBUTE), "uses", ("bank",))
    settings.DEADLETTER = {}
    ((code, text),) = messages()
    assert code == "E003" and "echo uses an unknown service 'bank'" in text


def test_an_atomic_task_is_named_if_a_router_keeps_the_jobs_elsewhere(settings, monkeypatch):
    settings.DEADLETTER = {"OVERRIDES": {tasks.echo.module_path: {"atomic": True}}}
    assert messages() == []
    monkeypatch.setattr(db.connection(), "alias", "jobs")
    found = {text.partition(":")[0]: (id_, text) for id_, text in messages()}
    id_, text = found[tasks.echo.module_path]
    assert id_ == "W007" and "'jobs'" in text and tasks.keyed.module_path not in found
