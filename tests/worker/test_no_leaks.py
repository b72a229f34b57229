"""Marked secrets go through a real worker, and then everything that a person sees is searched."""

import html
import logging
import re
import subprocess
from io import StringIO
from urllib.parse import urljoin, urlsplit

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from django_deadletter.management.commands.deadletter import SUBCOMMANDS
from django_deadletter.models import Attempt, DeadLetter, Effect, Job
from django_deadletter.payloads.redaction import Redactor
from django_deadletter.testing import run_jobs
from tests.support import letters, postgres
from tests.worker import eavesdropping, leaky

ENDINGS = {
    "returns": "succeeded",
    "returns what cannot be stored": "succeeded",
    "skips": "skipped",
    "retries": "dead",
    "fails": "dead",
    "fails in a group": "dead",
    "doubts": "dead",
    "exits": "dead",
    "crashes": "dead",
    "hangs": "dead",
}
SECRETS = leaky.DECLARED | leaky.NAMED | leaky.RECOGNISABLE
# Each subcommand, with every way in which it only reads. LETTER and JOB are each one's ids.
READINGS = {
    "export": ["--state all"],
    "list": ["--state all"],
    "show": ["LETTER", "LETTER --attempt all"],
    "jobs": ["list --state all", "show JOB", "show JOB --attempt all", "cancel JOB"],
    "groups": ["", "--cleared"],
    "dismiss": ["--all", "LETTER --resolved"],
    "undo": ["--all", "LETTER"],
    "cancel": [],
    "run-now": [],
    "pause": ["", "--queue default"],
    "resume": [],
    "doctor": [""],
    "worker": [],
    "import-q2": [],
    "health": [""],
    "prune": ["--dry-run"],
    "erase": ["JOB"],
    "reap": [],
    "rekey": [],
    "replay": ["--all", "--all --force --dry-run", "LETTER --dry-run"],
    "replays": ["list"],
    "stats": [""],
    "renamed": ["--all"],
    "settle": ["--all", "LETTER"],
}


def leaks(places, secrets=SECRETS):
    """Each secret's mark is one word, which survives any quoting or escaping."""
    return [
        (name, place, text[max(0, at - 80) : at + 80])
        for place, text in places.items()
        for name, secret in secrets.items()
        if (at := text.lower().find(re.match(r"[a-z]+|\d+", secret)[0])) >= 0
    ]


def crawl(client):
    """Every page that links lead to. Filters and orders combine without end, so each goes once."""
    pages, followed, waiting = {}, set(), ["/admin/"]
    # Nothing links to the preview of a dead letter that is blocked.
    blocked = letters.preview().blocked
    waiting += [letters.url("deadletter_replay", verdict.letter) for verdict in blocked]
    while waiting:
        url = waiting.pop(0)
        response = client.get(url, follow=True)
        assert response.status_code == 200, url
        pages[url] = response.getvalue().decode()
        for link in re.findall(r'<a [^>]*?href="([^"#]+)', pages[url]):
            target = urlsplit(urljoin(url, html.unescape(link)))
            names = (part.partition("=")[0] for part in target.query.split("&"))
            parts = {(target.path, name) for name in ["", *names]}
            parts = {
                part for part in parts if not part[1].startswith("_changelist") and part[1] != "o"
            }
            if target.path.startswith("/admin/django_deadletter/") and not parts <= followed:
                followed |= parts
                waiting.append(target.geturl())
    return pages


def command_outputs():
    ids = DeadLetter.objects.values_list("pk", "job")
    lines = {
        f"{name} {reading.replace('LETTER', str(pk)).replace('JOB', str(job))} {form}"
        for name in SUBCOMMANDS
        for reading in READINGS[name]
        for pk, job in ids
        for form in ("", "--json")
    }
    outputs = {}
    for line in lines:
        out = StringIO()
        try:
            call_command("deadletter", *line.split(), stdout=out, stderr=out)
        except CommandError as error:
            assert error.returncode == 3, line
            out.write(str(error))
        outputs[line] = out.getvalue()
    return outputs


def stored_errors():
    rows = {
        "attempts": Attempt.objects.values(),
        "dead letters": DeadLetter.objects.values(),
        "jobs": Job.objects.values("reason", "idempotency_key", "log"),
        "effects": Effect.objects.values("note"),
    }
    return {name: repr(list(values)) for name, values in rows.items()}


def database_dump():
    if connection.vendor == "sqlite":
        return "\n".join(connection.connection.iterdump())
    where = "host={HOST} port={PORT} user={USER} dbname={NAME}".format(**connection.settings_dict)
    return subprocess.check_output([postgres.find_programs() / "pg_dump", where], text=True)


@pytest.fixture
def middleware(settings):
    settings.DEADLETTER = {"MIDDLEWARE": ["tests.worker.leaky.Metadata"]}


def test_no_secret_is_shown_logged_or_dumped(workers, middleware, admin_client, admin_user, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "django")
    # An odd number returns a declared secret. The last job is a duplicate.
    jobs = [*enumerate(ENDINGS), (101, "returns"), (101, "returns")]
    for number, ending in jobs:
        leaky.enqueue(ending, number)
    dumps = {"while queued": database_dump()}
    options = {"LOGGING": eavesdropping.LOGGING, "DEBUG": True, "policy": {"backoff": [0]}}
    first = workers.burst("--processes", 2, "--verbosity", 3, **options)
    assert letters.states(Job) == [*ENDINGS.values(), "succeeded", "skipped"]
    reason = f"Fixed https://shop:{leaky.RECOGNISABLE['url']}@pay.example/"
    letters.replay(admin_user, DeadLetter.objects.filter(category="transient").get(), reason=reason)
    second = workers.burst(**options)
    dumps["at the end"] = database_dump()

    pages = crawl(admin_client)
    records = workers.marks("records")
    by_logger = {record["logger"]: "" for record in records}
    for record in records:
        by_logger[record["logger"]] += record["text"]
    # Under DEBUG it repeats every statement, so it shows what a dump shows.
    dumps["the SQL log"] = by_logger.pop("django.db.backends")
    mail = "".join(sent["text"] for sent in workers.marks("mail"))
    shown = {"output": first.log + second.log, "mail": mail, "this process": caplog.text}

    assert leaks(pages | by_logger | shown | command_outputs() | stored_errors()) == []
    # An email address is masked on pages, and is the only one that may be stored in clear.
    assert {name for name, _, _ in leaks(dumps)} == {"address"}

    # The search went where the secrets would be.
    for letter in DeadLetter.objects.all():
        for name, pk in ("deadletter_change", letter.pk), ("deadletter_replay", letter.pk):
            assert any(url.startswith(letters.url(name, pk)) for url in pages)
    assert {letters.url("job_change", job.pk) for job in Job.objects.all()} <= set(pages)
    logs = [*Attempt.objects.values_list("log"), *Job.objects.exclude(log=None).values_list("log")]
    assert len(logs) > len(ENDINGS) and all("saw [redacted]" in log for (log,) in logs)
    assert "saw [redacted]" in by_logger["django_deadletter"] and "saw [redacted]" in mail


def test_without_the_redactor_the_search_finds_every_secret(middleware, admin_client, monkeypatch):
    monkeypatch.setattr(Redactor, "text", lambda self, text, limit=None: text)
    monkeypatch.setattr(Redactor, "value", lambda self, value, limit=None: value)
    for number in range(2):
        leaky.enqueue("fails", number)
    run_jobs()
    assert {name for name, _, _ in leaks(crawl(admin_client))} == set(SECRETS)
    assert leaks(stored_errors())


def test_every_subcommand_is_searched_or_known_to_write():
    assert set(SUBCOMMANDS) <= set(READINGS)
