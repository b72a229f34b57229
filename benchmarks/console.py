"""The time and the queries of every page of the console: python -m benchmarks.console"""

import argparse
import html
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

import django
from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connection
from django.test import Client, override_settings
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from .support import backlog, databases, flags, report
from .support.site import ROOT

LIMIT = 1.0
# Seconds after which a query is stopped, so that one bad plan cannot hold up the run.
GIVE_UP = 10
CONSOLE = "/admin/django_deadletter/"
PREVIEW = f"{CONSOLE}deadletter/replay/?scope=list"
COMMON_TAG = f"{CONSOLE}job/?tag=region:eu"
OUTAGE = "0" * 16
# Besides every address as it is: the ones that do the most work with a query.
QUERIES = {
    "deadletter_changelist": [
        f"fingerprint={OUTAGE}",
        "state=all&p=5",
        "q=order 8830",
        "q=customer",
    ],
    "deadletter_export": ["format=csv"],
    "deadletter_replay": [f"fingerprint={OUTAGE}"],
    # One order, one customer, every dead letter, a word in every job's tag, and nothing.
    "deadletter_search": ["q=order 8830", "q=customer:8830", "q=http_503", "q=customer", "q=zebra"],
    "job_changelist": [
        "state__exact=scheduled&attempts__gt=0",
        "q=order 8830",
        "q=customer",
        "tag=customer:8830",
    ],
    "taskactivity_changelist": ["span=week&o=run"],
    "taskactivity_task": ["name=shop.tasks.pay_order&span=week"],
}
# It is no page, and writes three rows for each dead letter, so the limit does not apply.
FINAL = "the last confirmation of replaying all"


def one_team(user: object, action: str) -> dict[str, list[str]]:
    """An ACCESS hook that leaves two thirds of the dead letters."""
    return {"tasks": ["shop.tasks.pay_order"], "tags": ["team:growth"]}


class Figures(NamedTuple):
    seconds: float
    queries: int


def pages() -> Iterator[str]:
    """From the admin's own URLs, so that no page can be forgotten."""
    from django.contrib import admin

    for model, model_admin in admin.site._registry.items():
        if model._meta.app_label != "django_deadletter":
            continue
        for pattern in model_admin.urls:
            if not pattern.name or pattern.name.endswith(("_add", "_delete", "_history")):
                continue
            # Row 6 of the dead letters is one of the outage. The other tables have a row 1.
            row = 6 if model._meta.model_name == "deadletter" else 1
            names = pattern.pattern.converters
            path = reverse(
                f"admin:{pattern.name}", args=[OUTAGE if n == "fingerprint" else row for n in names]
            )
            action = pattern.name.removeprefix("django_deadletter_deadletter_")
            is_bulk = not names and action in [each.__name__ for each in model_admin.actions or ()]
            yield f"{path}?scope=list" if is_bulk else path
            if not names:
                name = pattern.name.removeprefix("django_deadletter_")
                yield from (f"{path}?{query}" for query in QUERIES.get(name, []))


def measure(
    client: Client, page: str, rounds: int, status: int = 200, **posted: str
) -> Figures | None:
    """None for an address that shows no page. Of a download, the time until it begins."""
    times = []
    for _ in range(rounds):
        with CaptureQueriesContext(connection) as queries:
            start = time.perf_counter()
            try:
                response = client.post(page, posted) if posted else client.get(page)
                if response.streaming:
                    next(iter(response), None)
            except OperationalError as error:
                print(f"{page}: {error}", file=sys.stderr)
                return Figures(math.inf, len(queries))
            times.append(time.perf_counter() - start)
        if response.status_code != status:
            print(f"{page} answers with {response.status_code}", file=sys.stderr)
            return None
    return Figures(median(times), len(queries))


def hidden(response: Any) -> dict[str, str]:
    fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', response.text)
    return {name: html.unescape(value) for name, value in fields}


def measure_pages(client: Client, rounds: int) -> Iterator[tuple[str, Figures | None]]:
    for page in dict.fromkeys(pages()):
        yield page, measure(client, page, rounds)
    first = {**hidden(client.get(PREVIEW)), "reason": "the provider is back"}
    yield f"{PREVIEW}, second confirmation", measure(client, PREVIEW, rounds, **first)


def measure_edit(client: Client, rounds: int) -> Iterator[tuple[str, Figures | None]]:
    from django_deadletter.models import Job

    payload = {"args": [], "kwargs": {"ids": list(range(300_000))}}
    Job.objects.filter(dead_letter=4).update(
        task="benchmarks.console_tasks.send_to", key_digest="", payload=json.dumps(payload)
    )
    page = reverse("admin:django_deadletter_deadletter_edit", args=[4])
    yield "editing a list of 300,000", measure(client, page, rounds)
    shown = client.get(page).text
    text = html.unescape(re.search(r'name="value.ids"[^>]*>([^<]*)', shown)[1])
    typed = {"revision": "0", "value.ids": text.replace("[", "[7,", 1)}
    yield "the diff of that edit", measure(client, page, rounds, **typed)


def measure_replay(client: Client, rounds: int) -> Iterator[tuple[str, Figures | None]]:
    from django_deadletter.models import Replay

    first = {**hidden(client.get(PREVIEW)), "reason": "the provider is back"}
    with override_settings(DEADLETTER={"POLICY": {"needs_approval": True}}):
        second = hidden(client.post(PREVIEW, first))
        yield FINAL, measure(client, PREVIEW, 1, status=302, **second)
        sql("VACUUM ANALYZE")
        waiting = Replay.objects.get(state="awaiting_approval")
        page = reverse("admin:django_deadletter_replay_change", args=[waiting.pk])
        yield "the page on which it is approved", measure(client, page, rounds)


def sql(statement: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(statement)


def tag_a_third(name: str, run: int) -> None:
    """Of every three runs of this many jobs, the first gets the tag."""
    sql("RESET statement_timeout")
    sql(f"""INSERT INTO django_deadletter_tag (job_id, name)
        SELECT id, '{name}' FROM django_deadletter_job WHERE id / {run} % 3 = 0""")
    sql("VACUUM ANALYZE django_deadletter_tag")
    sql(f"SET statement_timeout = '{GIVE_UP}s'")


def measure_all(jobs: int, rounds: int) -> dict[str, Figures]:
    from django.contrib.auth.models import Group, User

    call_command("migrate", verbosity=0)
    print(f"writing {jobs:,} jobs", file=sys.stderr)
    backlog.fill(jobs)
    user = User.objects.create_user("supervisor", is_staff=True)
    user.groups.add(Group.objects.get(name="Dead letter supervisors"))
    client = Client()
    client.force_login(user)
    sql(f"SET statement_timeout = '{GIVE_UP}s'")
    measured = dict(measure_pages(client, rounds))
    tag_a_third("team:growth", run=1)
    with override_settings(DEADLETTER={"ACCESS": f"{__name__}.one_team"}):
        measured |= {f"{page}, narrowed": found for page, found in measure_pages(client, rounds)}
        tag_a_third("region:eu", run=7)
        measured[f"{COMMON_TAG}, narrowed"] = measure(client, COMMON_TAG, rounds)
    measured[COMMON_TAG] = measure(client, COMMON_TAG, rounds)
    sql("RESET statement_timeout")
    measured |= measure_edit(client, rounds)
    measured |= measure_replay(client, rounds)
    return {page: figures for page, figures in measured.items() if figures}


def use_the_shop(server: databases.Database) -> None:
    sys.path.insert(0, str(ROOT / "example_project"))
    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    settings.DEBUG, settings.ALLOWED_HOSTS = False, ["testserver"]
    settings.DATABASES = {"default": {**server, "NAME": "benchmark"}}
    django.setup()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--jobs", type=flags.count, default=1_000_000, help="a tenth of them are dead letters")
    add("--fewer", type=flags.count, default=10_000, help="jobs in the run to compare it with")
    add("--rounds", type=flags.count, default=3, help="requests for each page")
    options = parser.parse_args()

    with databases.postgres_server() as server:
        report.print_conditions(server)
        use_the_shop(server)
        runs = []
        for jobs in (options.fewer, options.jobs):
            with databases.postgres(server):
                runs.append(measure_all(jobs, options.rounds))
                connection.close()

    rows, missed = [], []
    for page, large in runs[1].items():
        small = runs[0][page]
        cells = [f"{small.seconds * 1000:,.0f}", f"{large.seconds * 1000:,.0f}"]
        rows.append([page.removeprefix(CONSOLE), *cells, str(small.queries), str(large.queries)])
        if (large.seconds >= LIMIT and page != FINAL) or large.queries > small.queries:
            missed.append(rows[-1][0])
    sizes = [f"{options.fewer:,} jobs", f"{options.jobs:,}"]
    report.print_table(
        f"Each page for a supervisor, rendering included (median of {options.rounds})",
        ["page", *(f"ms, {size}" for size in sizes), *(f"queries, {size}" for size in sizes)],
        rows,
    )
    if missed:
        sys.exit(f"Over {LIMIT:.0f} s, or with queries that grow: {', '.join(missed)}")


if __name__ == "__main__":
    main()
