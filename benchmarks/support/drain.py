"""
A drain: workers empty a full queue. The clock runs from the start of the first job until the
commit of the last success, so it leaves out a worker's start-up. Each job writes its number to a
file as it starts, and the drain fails unless every number is there once.
"""

from collections.abc import Callable, Iterable
from types import ModuleType

from ..peers import INSERTING, ORDERING_KEYS
from . import databases, marks
from .site import Site


def drain(peer: ModuleType, site: Site, kind: str, jobs: int) -> float:
    """Jobs a second."""
    fill(peer, site, kind, jobs)
    peer.start(site, kind)
    return finish(site, kind, jobs, peer.successes)


def fill(peer: ModuleType, site: Site, kind: str, jobs: int) -> None:
    site.finish(site.call(peer.enqueue, kind, jobs))
    if "PORT" in site.database:
        # So that no queue's figure depends on when autovacuum or a checkpoint happens to come.
        # Like autovacuum, it leaves empty tables alone, or plans would take them to stay empty.
        filled = """SELECT relid::regclass::text FROM pg_stat_user_tables
                    WHERE pg_relation_size(relid) > 8192"""
        for (table,) in databases.query(site.database, filled):
            databases.query(site.database, f"ANALYZE {table}")
        databases.query(site.database, "CHECKPOINT")


def finish(
    site: Site, kind: str, jobs: int, outcomes: Callable[[Site], tuple[int, float]]
) -> float:
    """Wait until running workers are done, stop them and check their work. Jobs a second."""
    seen = (0, 0.0)

    def done() -> bool:
        nonlocal seen
        # The database is left alone until every job has started.
        if marks.count(site.marks) >= jobs:
            seen = outcomes(site)
        return seen[0] >= jobs

    site.wait_until(done, timeout=60 + jobs / 20, pause=0.01)
    site.stop()
    recorded, ended = seen
    if recorded != jobs:
        raise RuntimeError(f"{jobs} jobs left {recorded} outcomes.")
    starts = marks.read(site.marks)
    check_once((mark.number for mark in starts), jobs, "jobs started")
    if kind in INSERTING:
        rows = databases.query(site.database, "SELECT number FROM app_row")
        check_once((number for (number,) in rows), jobs, "rows were inserted")
    if kind in ("protected", "steps"):
        check_once((mark.number for mark in marks.read(site.steps)), 2 * jobs, "steps ran")
    if keys := ORDERING_KEYS.get(kind):
        for key in range(keys):
            numbers = [mark.number for mark in starts if mark.number % keys == key]
            if numbers != sorted(numbers):
                raise RuntimeError(f"The jobs of ordering key {key} started out of order.")
    return jobs / (ended - min(mark.at for mark in starts))


def check_once(numbers: Iterable[int], expected: int, what: str) -> None:
    seen = sorted(numbers)
    if seen != list(range(expected)):
        raise RuntimeError(f"{len(set(seen))} of {expected} {what}, {len(seen)} times in all.")
