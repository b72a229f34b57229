"""The time and the queries of every page of the console: python -m benchmarks.console"""

import argparse
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import django
from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from .support import backlog, databases, flags, report
from .support.site import ROOT

LIMIT = 1.0
# Seconds after which a query is stopped, so that one bad plan cannot hold up the run.
GIVE_UP = 10
CONSOLE = "/admin/django_deadletter/"
OUTAGE = "0" * 16
# Besides every address as it is: the ones that do the most work with a query.
QUERIES = {
    "deadletter_changelist": [f"fingerprint={OUTAGE}", "state=all&p=5", "q=order 8830"],
    "deadletter_export": ["format=csv"],
    "deadletter_replay": [f"fingerprint={OUTAGE}"],
    "deadletter_search": ["q=order 8830", "q=customer:8830", "q=http_503"],
    "job_changelist": ["state__exact=scheduled&attempts__gt=0", "q=order 8830"],
}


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
            # Row 2 of the dead letters is one of the outage. The other tables have a row 1.
            row = 2 if model._meta.model_name == "deadletter" else 1
            names = pattern.pattern.converters
            path = reverse(
                f"admin:{pattern.name}", args=[OUTAGE if n == "fingerprint" else row for n in names]
            )
            yield path
            if not names:
                name = pattern.name.removeprefix("django_deadletter_")
                yield from (f"{path}?{query}" for query in QUERIES.get(name, []))


def measure(client: Client, page: str, rounds: int, **posted: str) -> Figures | None:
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
        if response.status_code != 200:
            print(f"{page} answers with {response.status_code}", file=sys.stderr)
            return None
    return Figures(median(times), len(queries))


def measure_all(jobs: int, rounds: int) -> dict[str, Figures]:
    from django.contrib.auth.models import Group, User

    call_command("migrate", verbosity=0)
    print(f"writing {jobs:,} jobs", file=sys.stderr)
    backlog.fill(jobs)
    user = User.objects.create_user("supervisor", is_staff=True)
    user.groups.add(Group.objects.get(name="Dead letter supervisors"))
    client = Client()
    client.force_login(user)
    with connection.cursor() as cursor:
        cursor.execute(f"SET statement_timeout = '{GIVE_UP}s'")
    measured = {page: measure(client, page, rounds) for page in dict.fromkeys(pages())}
    preview = reverse("admin:django_deadletter_deadletter_replay")
    selection = re.search(r'name="selection" value="([^"]*)"', client.get(preview).text)[1]
    second = measure(client, preview, rounds, selection=selection, reason="the provider is back")
    measured[f"{preview}, second confirmation"] = second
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
        if large.seconds >= LIMIT or large.queries > small.queries:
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
