"""public.txt lists the names that the docs show to users, so that none changes by accident."""

import dataclasses
import inspect
import re
from argparse import SUPPRESS, _SubParsersAction
from importlib import import_module
from pathlib import Path

import pytest
from django.contrib.auth.models import Group, Permission
from django.core.management import BaseCommand, load_command_class
from django.urls import get_resolver
from prometheus_client.parser import text_string_to_metric_families

import django_deadletter
from django_deadletter import console, current_job, models
from django_deadletter.core.conf import Config, Retention
from django_deadletter.errors import Category
from django_deadletter.monitoring.alerts.alert import Alert
from django_deadletter.policy.options import Policy
from django_deadletter.policy.schedules import Timetable
from tests.support.docs import PAGES, ROOT
from tests.support.metrics import a_bit_of_everything, page

MODULES = [
    "",
    ".admin",
    ".bridges.streams",
    ".console",
    ".errors",
    ".middleware.opentelemetry",
    ".middleware.sentry",
    ".schedules",
    ".signals",
    ".testing",
    ".views",
]
BOOKMARKED = "_(changelist|change|group|search)$"
MODEL_FIELDS = {
    models.Job: ["id", "task", "state", "attempts", "reason"],
    models.DeadLetter: ["id", "job", "state", "category", "reason"],
    models.AuditEvent: "at action actor actor_id reason count subjects details".split(),  # noqa: SIM905
}


def exports():
    for module in (import_module(f"django_deadletter{name}") for name in MODULES):
        for name in module.__all__:
            yield f"export {module.__name__}.{name}"
            if inspect.isfunction(function := getattr(module, name)):
                yield from parameters(f"{module.__name__}.{name}", function)
    yield from parameters("django_deadletter.errors.JobError", django_deadletter.errors.JobError)
    yield from parameters("django_deadletter.errors.Skip", django_deadletter.errors.Skip)


def parameters(name, function):
    for index, p in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {index}" if p.kind <= p.POSITIONAL_OR_KEYWORD else ""
        yield f"parameter {name} {p.name}{place}{' optional' if p.default is not p.empty else ''}"


def names():
    schemas = {"setting": Config, "option": Policy, "period": Retention, "schedule": Timetable}
    for kind, schema in {**schemas, "alert": Alert, "preview": console._Preview}.items():
        found = (f"{kind} {f.name}" for f in dataclasses.fields(schema) if f.name[0] != "_")
        # An anchor is no option: only an import sets it.
        yield from (name for name in found if name != "schedule anchor")
    yield from (f"current_job {name}" for name in dir(current_job()) if name[0] != "_")
    for model, fields in MODEL_FIELDS.items():
        yield from (f"field {model.__name__}.{model._meta.get_field(f).name}" for f in fields)
    for kind, choices in {
        "category": Category,
        "job state": models.Job.State,
        "letter state": models.DeadLetter.State,
        "replay state": models.Replay.State,
        "audit action": models.AuditEvent.Action,
    }.items():
        yield from (f"{kind} {value}" for value in choices.values)


def commands():
    djangos = {action.dest for action in BaseCommand().create_parser("", "")._actions}

    def of(name, parser):
        yield f"command {name}"
        for action in parser._actions:
            if isinstance(action, _SubParsersAction):
                for sub, its_parser in action.choices.items():
                    yield from of(f"{name} {sub}", its_parser)
            elif action.dest not in {*djangos, "skip_checks"} and action.help != SUPPRESS:
                words = action.option_strings or action.choices or [action.metavar]
                yield from (f"flag {name} {word}" for word in words)

    # Its flags are those of the project's own runserver.
    yield "command rundev"
    for name in "deadletter", "runworker":
        yield from of(name, load_command_class("django_deadletter", name).create_parser("", name))


def metrics():
    a_bit_of_everything()
    for family in text_string_to_metric_families(page()):
        labels = sorted({label for sample in family.samples for label in sample.labels})
        yield f"metric {family.name} {family.type} {','.join(labels)}".rstrip()


def permissions():
    ours = Permission.objects.filter(content_type__app_label="django_deadletter")
    yield from (f"permission {permission.codename}" for permission in ours)
    for group in Group.objects.all():
        yield from (f"group {group.name}: {p.codename}" for p in group.permissions.all())


def routes():
    """People bookmark them, and alerts link to them."""
    pages = get_resolver().namespace_dict["admin"][1].reverse_dict
    for name in pages:
        if str(name).startswith("django_deadletter_") and re.search(BOOKMARKED, name):
            for ((path, _),), *_ in pages.getlist(name):
                yield f"route {re.sub(r'%[(].*?[)]s', '*', path)}"


def test_nothing_public_has_gone_and_nothing_became_public_by_accident(script):
    found = {*exports(), *names(), *commands(), *metrics(), *permissions(), *routes()}
    listed = set(Path(__file__).with_name("public.txt").read_text().splitlines())
    gone, new = ("\n".join(sorted(lines)) for lines in (listed - found, found - listed))
    assert not gone, (
        "Programs may rely on these. Keep them, unless users gain from the break: then take them "
        f"out of public.txt, and put the upgrade step in CHANGELOG.md.\n{gone}"
    )
    assert not new, f"If users are meant to rely on these, add them to public.txt:\n{new}"


@pytest.mark.parametrize("kind", ["setting", "option", "export", "command"])
def test_the_reference_has_each(kind):
    reference = (ROOT / "docs/reference/api.md").read_text()
    wanted = [line for line in (*exports(), *names(), *commands()) if line.startswith(f"{kind} ")]
    words = [re.split("[ .]", line)[-1] for line in wanted]
    assert words and [w for w in words if not re.search(rf"[` ]{w}[`( ]", reference)] == []


def test_the_docs_name_every_flag():
    manual = "".join((ROOT / path).read_text() for path in PAGES)
    flags = {line.split()[-1] for line in commands() if " --" in line}
    assert flags and {flag for flag in flags if not re.search(rf"{flag}\b", manual)} == set()
