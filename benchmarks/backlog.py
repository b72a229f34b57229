"""What a backlog at the gate costs other jobs: python -m benchmarks.backlog"""

import argparse
import sys
from statistics import median
from types import SimpleNamespace
from typing import Any

from .peers import deadletter
from .support import databases, flags, report
from .support.drain import drain
from .support.site import Site

POLICIES: dict[str, dict[str, str]] = {
    "none": {},
    "one blocked key": {"ordering_key": "the same"},
    "a paused queue": {},
    "a rate limit": {"rate_limit": "1/h"},
}


def pile_up(case: str, count: int) -> None:
    """Ahead of the other jobs and still queued, so that the worker has yet to find them blocked."""
    from django_deadletter import enqueue_many
    from django_deadletter.models import Key
    from django_deadletter.store import db, pauses

    from .app.tasks import backlog

    if case == "a paused queue":
        with db.transaction():
            pauses.pause(Key.Kind.QUEUE_PAUSE, ["paused"], None, "")
        backlog = backlog.using(queue_name="paused")
    enqueue_many(backlog, [{}] * count)


def measure(server: databases.Database, case: str, waiting: int, jobs: int) -> tuple[float, float]:
    """The other jobs' rate, and the seconds from the first claim until the first of them began."""
    settings = {
        **deadletter.SETTINGS,
        "TASKS": {"default": {**deadletter.SETTINGS["TASKS"]["default"], "QUEUES": []}},
        "DEADLETTER": {"OVERRIDES": {"benchmarks.app.tasks.backlog": POLICIES[case]}},
    }
    peer: Any = SimpleNamespace(**{**vars(deadletter), "SETTINGS": settings})
    with databases.postgres(server) as database, Site(peer, database) as site:
        site.migrate()
        if case != "none":
            site.finish(site.call(pile_up, case, waiting))
        rate = drain(peer, site, "noop", jobs)
        blocked, held_up = databases.query(
            database,
            """SELECT count(*) FILTER (WHERE state = 'blocked'), date_part('epoch',
                   min(started_at) FILTER (WHERE state = 'succeeded')
                   - min(state_changed_at) FILTER (WHERE state = 'blocked'))
               FROM django_deadletter_job""",
        )[0]
    if case != "none" and blocked < waiting - 1:
        raise RuntimeError(f"Only {blocked} of {waiting} jobs were blocked.")
    return rate, max(held_up or 0.0, 0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=flags.count, default=100_000)
    parser.add_argument("--jobs", type=flags.count, default=20_000)
    parser.add_argument("--rounds", type=flags.count, default=3)
    options = parser.parse_args()

    runs: dict[str, list[tuple[float, float]]] = {case: [] for case in POLICIES}
    with databases.postgres_server() as server:
        report.print_conditions(server)
        for _ in range(options.rounds):
            for case in POLICIES:
                runs[case].append(measure(server, case, options.waiting, options.jobs))
                print(case, *runs[case][-1], file=sys.stderr)
    usual = median(rate for rate, _ in runs["none"])
    rows = []
    for case, figures in runs.items():
        rates, delays = zip(*figures, strict=True)
        ratio, delay = f"{median(rates) / usual:.2f}", f"{median(delays):.1f}"
        rows.append([case, *report.spread(rates, ",.0f"), ratio, delay])
    report.print_table(
        f"{options.jobs:,} no-op jobs a second, behind {options.waiting:,} that wait for",
        ["backlog", "median", "min", "max", "of none", "seconds to set it aside"],
        rows,
    )


if __name__ == "__main__":
    # Under its own name, which is how the site's processes import `pile_up`.
    from benchmarks import backlog as this

    this.main()
