"""The time and the queries of every page of the console: python -m benchmarks.console"""

import argparse
import html
import json
import math
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from hashlib import md5
from statistics import median
from typing import Any, NamedTuple

import django
from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connection, transaction
from django.test import Client, override_settings
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from .support import backlog, databases, flags, report
from .support.site import ROOT

LIMIT = 1.0
SEARCH_LIMIT = 0.2
# A page that takes less than this share of its limit is asked only once.
QUICK = 0.6
# A page may need a query or two more at times, such as when a queue has waited long enough.
SLACK = 2
# Seconds after which a query is stopped, so that one bad plan cannot hold up the run.
GIVE_UP = 10
CONSOLE = "/admin/django_deadletter/"
REPLAY = f"{CONSOLE}deadletter/replay/?scope=list"
TWO_TAGS = "tag=region:eu&tag=team:growth"
OUTAGE = "0" * 16
# Each of these names a few jobs, or none, and has to answer within `SEARCH_LIMIT`.
SEARCHES = [
    "q=order 30030",
    "q=30030",
    "q=customer:30030",
    "q=request-30030",
    # A provider key, and a dead letter's argument.
    f"q={md5(b'30030').hexdigest()}",
    "q=send 30060",
    "q=zebra",
]
# Besides every address as it is: the ones that do the most work with a query.
QUERIES = {
    "deadletter_changelist": [
        f"fingerprint={OUTAGE}",
        "state=all&p=5",
        "o=2",
        f"{TWO_TAGS}&o=2",
        "q=order 8830",
        "q=customer",
    ],
    "auditevent_changelist": ["q=pay_order", "q=zebra"],
    "deadletter_export": ["format=csv"],
    "deadletter_replay": [f"fingerprint={OUTAGE}"],
    # Every dead letter, a word in every job's tag, and an address that half of them have, masked.
    "deadletter_search": [*SEARCHES, "q=http_503", "q=customer", "q=reader30060@example.com"],
    "job_cancel": ["tag=region:eu"],
    "job_changelist": [
        "state__exact=scheduled&attempts__gt=0",
        "q=order 8830",
        "q=customer",
        "tag=customer:8830",
        "tag=region:eu",
        # By task, and the latest first.
        "o=2",
        "o=-7",
        f"{TWO_TAGS}&o=2",
    ],
    "taskactivity_changelist": ["span=week&o=run"],
    "taskactivity_task": ["name=shop.tasks.pay_order&span=week"],
}


def one_team(user: object, action: str) -> dict[str, list[str]]:
    """An ACCESS hook that leaves two thirds of the dead letters."""
    return {"tasks": ["shop.tasks.pay_order"], "tags": ["team:growth"]}


def one_tag(user: object, action: str) -> dict[str, list[str]]:
    """An ACCESS hook that leaves a third of all rows."""
    return {"tags": ["team:growth"]}


VIEWERS = {"all": "", "a task and a tag": f"{__name__}.one_team", "a tag": f"{__name__}.one_tag"}


class Figures(NamedTuple):
    seconds: float
    queries: int


Measured = Iterator[tuple[str, Figures | None]]


def pages() -> Iterator[str]:
    """From the admin's own URLs, so that no page can be forgotten."""
    from django.contrib import admin

    from django_deadletter.admin.actions.scope import ScopedAction

    # Dead letter 6 is one of the outage, and every viewer may see it and job 201. The other
    # tables have a row 1.
    rows = {"deadletter": 6, "job": 201}
    for model, model_admin in admin.site._registry.items():
        if model._meta.app_label != "django_deadletter":
            continue
        kind, actions = model._meta.model_name, model_admin.console_actions
        scoped = [f"{kind}_{each.name}" for each in actions if issubclass(each, ScopedAction)]
        for pattern in model_admin.urls:
            if not pattern.name or pattern.name.endswith(("_add", "_delete", "_history")):
                continue
            name, parts = (
                pattern.name.removeprefix("django_deadletter_"),
                pattern.pattern.converters,
            )
            values = [OUTAGE if part == "fingerprint" else rows.get(kind, 1) for part in parts]
            path = reverse(f"admin:{pattern.name}", args=values)
            yield f"{path}?scope=list" if name in scoped and not parts else path
            if not parts:
                yield from (f"{path}?{query}" for query in QUERIES.get(name, []))


def limit_of(page: str) -> float:
    return SEARCH_LIMIT if page.partition("/search/?")[2] in SEARCHES else LIMIT


def measure(
    client: Client, page: str, rounds: int, status: int = 200, **posted: str
) -> Figures | None:
    """
    None for an address that shows no page. Of a download, the time until it begins.

    What a form changes is rolled back. A page that is far below the limit is asked only once.
    """
    times: list[float] = []
    while len(times) < rounds and (not times or times[0] > QUICK * limit_of(page)):
        with CaptureQueriesContext(connection) as queries, undone() if posted else nullcontext():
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
            if posted or response.status_code not in (302, 403, 404):
                sys.exit(f"{page} answers with {response.status_code}")
            return None
    return Figures(median(times), len(queries))


@contextmanager
def undone() -> Iterator[None]:
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def form(response: Any) -> dict[str, str]:
    """A page's hidden fields and its first selection, with a reason and an answer."""
    fields = re.findall(r'type="(?:hidden|radio)" name="(\w+)" value="([^"]*)"', response.text)
    values = {name: html.unescape(value) for name, value in reversed(fields)}
    return {**values, "reason": "the provider is back", "happened": "no"}


def measure_pages(client: Client, rounds: int) -> Measured:
    for page in dict.fromkeys(pages()):
        yield page, measure(client, page, rounds)
    first = form(client.get(REPLAY))
    yield "the second confirmation of replaying all", measure(client, REPLAY, rounds, **first)
    second = form(client.post(REPLAY, first))
    yield "confirming to replay all", measure(client, REPLAY, rounds, 302, **second)
    for action in "dismiss", "resolve":
        yield from measure_confirming(client, rounds, action)


def measure_confirming(client: Client, rounds: int, action: str, state: str = "open") -> Measured:
    page = f"{CONSOLE}deadletter/{action}/?state={state}"
    yield (
        f"confirming to {action} all",
        measure(client, page, rounds, 302, **form(client.get(page))),
    )


def measure_edit(client: Client, rounds: int) -> Measured:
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


def measure_in_turn(client: Client, rounds: int) -> Measured:
    """The pages that need an earlier decision about all dead letters to have been carried out."""
    with override_settings(DEADLETTER={"POLICY": {"needs_approval": True}}):
        page = client.post(REPLAY, form(client.post(REPLAY, form(client.get(REPLAY))))).url
        yield "a replay that is being prepared", measure(client, page, rounds)
        carry_out("preparing the replay")
        approver = supervisor("approver")
        yield "the page on which it is approved", measure(approver, page, rounds)
    for control in "approve", "cancel":
        address, fields = page.replace("change", control), form(approver.get(page))
        yield f"confirming to {control} it", measure(approver, address, rounds, 302, **fields)
    approver.post(address, fields)
    carry_out("cancelling it")

    sql("UPDATE django_deadletter_effect SET state = 'started' WHERE has_dead_job")
    sql("VACUUM ANALYZE django_deadletter_effect")
    page = f"{CONSOLE}deadletter/settle/?state=open"
    yield "the preview of settling, with all in doubt", measure(client, page, rounds)
    yield from measure_confirming(client, rounds, "settle")

    page = f"{CONSOLE}deadletter/dismiss/?state=open"
    page = client.post(page, form(client.get(page))).url
    yield "the progress of dismissing all", measure(client, page, rounds)
    carry_out("dismissing all")
    page = f"{CONSOLE}deadletter/reopen/?state=dismissed"
    yield "the preview of reopening all", measure(client, page, rounds)
    yield from measure_confirming(client, rounds, "reopen", "dismissed")


def carry_out(what: str) -> None:
    """Do a worker's part of a decision, and print how long that took."""
    from django_deadletter.services.bulk import batches

    count, times, start = 0, [], time.perf_counter()
    while size := batches.advance():
        count += size
        times.append(time.perf_counter() - start - sum(times))
    longest = f"{max(times, default=0):.2f} s for the longest batch"
    print(f"{what}, in the background: {count:,} in {sum(times):.1f} s, {longest}", flush=True)
    # As autovacuum would.
    sql("VACUUM ANALYZE django_deadletter_deadletter, django_deadletter_replayitem")


def sql(statement: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(statement)


def supervisor(name: str) -> Client:
    from django.contrib.auth.models import Group, User

    user = User.objects.create_user(name, is_staff=True)
    user.groups.add(Group.objects.get(name="Dead letter supervisors"))
    client = Client()
    client.force_login(user)
    return client


def measure_all(jobs: int, rounds: int) -> dict[str, dict[str, Figures]]:
    """By page, and then by viewer."""
    call_command("migrate", verbosity=0)
    print(f"writing {jobs:,} jobs", file=sys.stderr)
    backlog.fill(jobs)
    client, measured = supervisor("supervisor"), defaultdict(dict)
    sql(f"SET statement_timeout = '{GIVE_UP}s'")
    for viewer, hook in VIEWERS.items():
        with override_settings(DEADLETTER={"ACCESS": hook} if hook else {}):
            for page, figures in measure_pages(client, rounds):
                if figures:
                    measured[page][viewer] = figures
    for page, figures in (*measure_edit(client, rounds), *measure_in_turn(client, rounds)):
        if figures:
            measured[page]["all"] = figures
    return measured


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
    # With fewer, a viewer's dead letters would not make a large selection, which has other queries.
    add("--fewer", type=flags.count, default=70_000, help="jobs in the run to compare it with")
    add("--rounds", type=flags.count, default=3, help="requests for each slow page")
    options = parser.parse_args()

    with databases.postgres_server() as server:
        report.print_conditions(server)
        use_the_shop(server)
        runs = []
        for jobs, rounds in (options.fewer, 1), (options.jobs, options.rounds):
            with databases.postgres(server):
                runs.append(measure_all(jobs, rounds))
                connection.close()

    rows, missed = [], []
    for page, by_viewer in runs[1].items():
        name, fewer = page.removeprefix(CONSOLE), runs[0][page]
        for viewer, (seconds, queries) in by_viewer.items():
            grows = viewer in fewer and queries > fewer[viewer].queries + SLACK
            if seconds >= limit_of(page) or grows:
                missed.append(f"{name} ({viewer})")
        shown = [fewer.get("all"), *map(by_viewer.get, VIEWERS)]
        cells = [f"{each.seconds * 1000:,.0f} ({each.queries})" if each else "" for each in shown]
        rows.append([name, *cells])
    report.print_table(
        f"Milliseconds (and queries), by what ACCESS leaves of {options.jobs:,} jobs",
        ["page", f"all of {options.fewer:,}", *VIEWERS],
        rows,
    )
    if missed:
        sys.exit(f"Over their limit, or with queries that grow: {', '.join(missed)}")


if __name__ == "__main__":
    main()
