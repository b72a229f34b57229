"""What a scrape of the metrics costs: python -m benchmarks.scrape"""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from .peers import deadletter
from .support import databases, flags, report
from .support.drain import drain
from .support.site import Site

MOST_SLOWER = 2.0
MOST_LOST = 0.05
TURNS = 5
SCRAPES = 20

# They ended over the last week, and are counted as the workers would have counted them.
_FINISHED = """
    INSERT INTO django_deadletter_job (task, state, attempts, finished_at, payload)
    SELECT 'benchmarks.app.tasks.perform', 'succeeded', 1,
        now() - interval '7 days' * (1 - n / {jobs}.0), '{{"args":[],"kwargs":{{}}}}'
    FROM generate_series(1, {jobs}) AS n;

    INSERT INTO django_deadletter_tally (counts)
    VALUES ('[["finished", "default", "succeeded", {jobs}]]')
"""


def scrape() -> float:
    """Seconds, on an open connection: connecting would hide a difference."""
    from django.test import RequestFactory, override_settings

    from django_deadletter.views import metrics

    request = RequestFactory().get("/metrics")
    with override_settings(DEADLETTER={"METRICS_PUBLIC": True}):
        start = time.perf_counter()
        if b"deadletter_database_up 1" not in metrics(request).content:
            raise RuntimeError("The scrape failed.")
        return time.perf_counter() - start


def time_scrapes(path: str) -> None:
    scrape()
    Path(path).write_text(" ".join(str(scrape()) for _ in range(SCRAPES)))


def scrape_every(seconds: int, ready: str) -> None:
    scrape()
    Path(ready).touch()
    while True:
        time.sleep(max(0.0, seconds - scrape()))


def scrape_times(server: databases.Database, finished: int) -> dict[int, list[float]]:
    """Milliseconds, by the number of finished jobs. They take turns, so drift favours neither."""
    with ExitStack() as stack:
        sites = {}
        for count in 0, finished:
            database = stack.enter_context(databases.postgres(server, f"finished_{count}"))
            sites[count] = stack.enter_context(Site(deadletter, database))
            sites[count].migrate()
            if count:
                databases.query(database, _FINISHED.format(jobs=count))
            databases.query(database, "VACUUM ANALYZE")
        databases.query(server, "CHECKPOINT")

        times: dict[int, list[float]] = {count: [] for count in sites}
        for count, site in [*sites.items()] * TURNS:
            path = site.log.with_name("times")
            site.finish(site.manage("shell", "-c", _calling("time_scrapes", str(path))))
            times[count] += (1000 * float(seconds) for seconds in path.read_text().split())
        return times


def drain_rate(server: databases.Database, jobs: int, scraped: bool) -> float:
    with databases.postgres(server) as database, Site(deadletter, database) as site:
        site.migrate()
        if scraped:
            ready = site.log.with_name("ready")
            site.manage("shell", "-c", _calling("scrape_every", 1, str(ready)))
            site.wait_until(ready.exists, timeout=60)
        return drain(deadletter, site, "noop", jobs)


def _calling(function: str, *arguments: object) -> str:
    # `Site.call` would look for it in `__main__`.
    return f"from benchmarks.scrape import {function}; {function}(*{arguments!r})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--finished", type=flags.count, default=1_000_000, help="finished jobs in the table")
    add("--jobs", type=flags.count, default=50_000, help="jobs in each drain")
    add("--rounds", type=flags.count, default=7, help="drains with scrapes, and without")
    options = parser.parse_args()

    with databases.postgres_server() as server:
        report.print_conditions(server)
        times = scrape_times(server, options.finished)
        report.print_table(
            f"Milliseconds for a scrape (scrapes: {TURNS * SCRAPES})",
            ["finished jobs", "median", "min", "max"],
            [[f"{count:,}", *report.spread(figures, ".1f")] for count, figures in times.items()],
        )
        rates: dict[bool, list[float]] = {False: [], True: []}
        for turn in range(options.rounds):
            # Each goes first in turn, so that a machine's drift favours neither.
            for scraped in (True, False) if turn % 2 else (False, True):
                rates[scraped].append(drain_rate(server, options.jobs, scraped))
        report.print_table(
            f"No-op jobs drained a second (jobs: {options.jobs:,}, rounds: {options.rounds})",
            ["scrapes", "median", "min", "max"],
            [
                ["every second" if scraped else "none", *report.spread(figures, ",.0f")]
                for scraped, figures in rates.items()
            ],
        )

    slower = median(times[options.finished]) / median(times[0])
    lost = 1 - median(rates[True]) / median(rates[False])
    print(f"\nWith finished jobs a scrape takes {slower:.2f} times as long (limit: {MOST_SLOWER}).")
    print(f"Scraping slows the drain by {lost:.1%} (limit: {MOST_LOST:.0%}).")
    sys.exit(slower > MOST_SLOWER or lost >= MOST_LOST)


if __name__ == "__main__":
    main()
