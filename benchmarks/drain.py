"""How fast two worker processes empty a full queue: python -m benchmarks.drain"""

import argparse
import sys
from collections.abc import Iterable
from importlib.metadata import version
from statistics import median
from types import ModuleType

from . import peers
from .support import databases, flags, marks, report
from .support.site import Site

KINDS = {"noop": "No-op jobs", "insert": "Jobs with one ORM insert"}


def drain(peer: ModuleType, site: Site, kind: str, jobs: int) -> float:
    """Jobs a second, from the start of the first until the commit of the last success."""
    site.finish(site.call(peer.enqueue, kind, jobs))
    # So that no queue's figure depends on when autovacuum or a checkpoint happens to come.
    databases.query(site.database, "ANALYZE")
    databases.query(site.database, "CHECKPOINT")

    peer.start(site)
    # The database is left alone until every job has started.
    site.wait_until(
        lambda: marks.count(site.marks) >= jobs and peer.successes(site)[0] >= jobs,
        timeout=60 + jobs / 20,
    )
    _, ended = peer.successes(site)
    site.stop()

    starts = marks.read(site.marks)
    check_once((mark.number for mark in starts), jobs, "started")
    if kind == "insert":
        rows = databases.query(site.database, "SELECT number FROM app_row")
        check_once((number for (number,) in rows), jobs, "inserted")
    return jobs / (ended - min(mark.at for mark in starts))


def check_once(numbers: Iterable[int], jobs: int, what: str) -> None:
    seen = sorted(numbers)
    if seen != list(range(jobs)):
        raise RuntimeError(f"Of {jobs} jobs, {len(set(seen))} {what}, {len(seen)} times in all.")


def compare(
    server: databases.Database, names: list[str], kind: str, jobs: int, rounds: int
) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        # A different queue goes first each time, so that a machine's drift favours none.
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            peer = peers.load(name)
            with databases.postgres(server) as database, Site(peer, database) as site:
                peer.install(site)
                rates[name].append(drain(peer, site, kind, jobs))
            print(f"{kind}, round {turn + 1}, {name}: {rates[name][-1]:,.0f}", file=sys.stderr)
    return rates


def print_rates(title: str, rates: dict[str, list[float]]) -> None:
    rows = []
    for name, figures in rates.items():
        distribution = peers.load(name).DISTRIBUTION
        ratio = f"{median(rates[peers.OURS]) / median(figures):.2f}" if peers.OURS in rates else ""
        rows.append([distribution, version(distribution), *report.spread(figures, ",.0f"), ratio])
    report.print_table(title, ["queue", "version", "median", "min", "max", "ours / it"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--peers", nargs="+", choices=peers.NAMES, default=peers.NAMES, help="queues to run")
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="what a job does")
    add("--jobs", type=flags.count, default=20_000, help="jobs in each drain")
    add("--rounds", type=flags.count, default=5, help="drains for each queue and kind")
    options = parser.parse_args()

    with databases.postgres_server() as server:
        report.print_conditions(server)
        for kind in options.kinds:
            rates = compare(server, options.peers, kind, options.jobs, options.rounds)
            title = f"{KINDS[kind]} drained a second by two worker processes"
            print_rates(f"{title} (jobs: {options.jobs:,}, rounds: {options.rounds})", rates)


if __name__ == "__main__":
    main()
