"""Upgrade a busy 0.1.0 database, and check every job: python -m benchmarks.upgrade"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from .peers import deadletter
from .support import databases, flags, marks, report
from .support.databases import Database, count, query
from .support.site import ROOT, Process, Site

RELEASE = "73b9959"
PROJECT = "benchmarks.app.upgraded"
JOB = "django_deadletter_job"

# Jobs of each kind in a thousand. `pay` has a key, a tag and two effects, and fails between them.
SHARES = {
    "plain succeeded": 590,
    "pay succeeded": 300,
    "pay dead": 50,
    "plain scheduled": 30,
    "pay retrying": 2,
    "pay queued": 8,
    "plain queued": 20,
    # These come on top, because only their keys and effects are left.
    "pay pruned": 50,
}
# The argument of the one real job of each kind. A copy's argument is its id.
ORIGINALS = {kind: 2_000_000_000 + index for index, kind in enumerate(SHARES)}
FIRST_OF_SITE = 1_000_000_001
ASKED_AGAIN = 100

KEY = "'order:' || n"
DIGEST = f"encode(sha256(convert_to({KEY}, 'UTF8')), 'hex')"
KEYED = {
    "idempotency_key": f"CASE WHEN idempotency_key = '' THEN '' ELSE {KEY} END",
    "key_digest": f"CASE WHEN key_digest = '' THEN '' ELSE {DIGEST} END",
}
# For each table: which rows belong to the original, and what differs in its copy `n`.
COPIES = {
    "job": ("id = {id}", {"id": "n", "payload": "replace(payload, '{number}', n::text)", **KEYED}),
    "tag": ("job_id = {id}", {"job_id": "n", "name": KEY}),
    "attempt": ("job_id = {id}", {"job_id": "n"}),
    "deadletter": ("job_id = {id}", {"job_id": "n", **KEYED}),
    "effect": (
        "job_id = {id}",
        {"job_id": "n", "owner": DIGEST, "idempotency_key": KEY, "key": "gen_random_uuid()"},
    ),
    "key": (
        "digest = '{digest}'",
        {
            "digest": DIGEST,
            "holders": "replace(holders::text, '{id}', n::text)::jsonb",
            "succeeded_by": "CASE WHEN succeeded_by IS NOT NULL THEN n END",
        },
    ),
}


def call(site: Site, function: str, *arguments: object) -> Process:
    """Like `Site.call`, for a module that cannot be imported without the site's settings."""
    code = f"import django; django.setup(); import {PROJECT} as it; it.{function}(*{arguments!r})"
    return site.start(site.python, "-c", code)


def check_out_release(folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", RELEASE, "django_deadletter"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")


def columns_of(database: Database, table: str) -> list[str]:
    sql = f"SELECT column_name FROM information_schema.columns WHERE table_name = '{table}'"
    return [name for (name,) in query(database, sql)]


def fill(site: Site, jobs: int) -> dict[str, range]:
    """Have the release store one job of each kind, and copy its rows. Returns the copies' ids."""
    queued = [kind for kind in SHARES if kind.endswith("queued")]
    site.finish(call(site, "enqueue_originals", [kind for kind in SHARES if kind not in queued]))
    site.finish(site.manage("runworker", "--burst"))
    site.finish(call(site, "enqueue_originals", queued))
    originals = {
        kind: query(site.database, f"SELECT id, key_digest FROM {JOB} WHERE payload ~ '{number}'")
        for kind, number in ORIGINALS.items()
    }
    ids, first = {}, 100
    for kind, [(job_id, digest)] in originals.items():
        ids[kind] = range(first, first := first + jobs * SHARES[kind] // 1000)
        copy(site.database, kind, ids[kind], id=job_id, digest=digest, number=ORIGINALS[kind])
    query(site.database, f"ALTER TABLE {JOB} ALTER id RESTART {first}")
    query(site.database, "VACUUM ANALYZE")
    for path in site.marks, site.steps:
        path.write_bytes(b"")
    return ids


def copy(database: Database, kind: str, ids: range, **original: object) -> None:
    """Put the copies in the place of the original."""
    inserts, deletes = [], []
    for name, (belongs, changes) in COPIES.items():
        table = f"django_deadletter_{name}"
        values = {column: column for column in columns_of(database, table) if column != "id"}
        values |= changes
        if kind != "pay pruned" or name in ("effect", "key"):
            inserts.append(
                f"""INSERT INTO {table} ({", ".join(values)})
                    WITH original AS MATERIALIZED (SELECT * FROM {table} WHERE {belongs})
                    SELECT {", ".join(values.values())}
                    FROM generate_series({ids.start}, {ids.stop - 1}) AS n, original"""
            )
        deletes.append(f"DELETE FROM {table} WHERE {belongs}")
    query(database, "; ".join(inserts + deletes).format(**original))


def among(*ranges: range) -> str:
    return " OR ".join(f"id BETWEEN {ids.start} AND {ids.stop - 1}" for ids in ranges)


def checksum(database: Database, columns: list[str], ranges: list[range]) -> Any:
    row = f"hashtextextended(ROW({', '.join(columns)})::text, 0)"
    return query(database, f"SELECT count(*), sum({row}) FROM {JOB} WHERE {among(*ranges)}")


def compare(what: str, path: Path, expected: list[int]) -> list[str]:
    found, wanted = Counter(mark.number for mark in marks.read(path)), Counter(expected)
    faults = {"missing": wanted - found, "repeated or not due": found - wanted}
    return [
        f"{some.total():,} {what} are {fault}, such as {list(some)[:5]}."
        for fault, some in faults.items()
        if some
    ]


def upgrade(site: Site, release: Path, jobs: int) -> tuple[dict[str, str], list[str]]:
    """Returns the figures, and the faults that were found."""
    database, waits, stop = site.database, release / "waits", release / "stop"
    site.root = release
    site.migrate()
    if count(database, "django_migrations WHERE app = 'django_deadletter'") != 1:
        raise RuntimeError("The site has not imported the release's code.")
    ids = fill(site, jobs)
    replayed, dead = ids["pay dead"][:ASKED_AGAIN], ids["pay dead"][ASKED_AGAIN:]
    paid = [*ids["pay succeeded"][:ASKED_AGAIN], *ids["pay pruned"][:ASKED_AGAIN]]
    at_rest = [ids["plain succeeded"], ids["pay succeeded"], ids["plain scheduled"], dead]
    columns = columns_of(database, JOB)
    before = checksum(database, columns, at_rest)
    [(size,)] = query(database, "SELECT pg_size_pretty(pg_database_size(current_database()))")

    print("Running 0.1.0", file=sys.stderr)
    web = call(site, "serve", FIRST_OF_SITE, str(waits), str(stop))
    site.wait_until(lambda: waits.exists() and waits.stat().st_size > 0, 60)
    workers = [site.manage("runworker") for _ in range(2)]
    site.wait_until(lambda: marks.count(site.marks) >= len(ids["pay queued"]) / 2, 300, 0.01)
    for worker in workers:
        worker.terminate()
    for worker in workers:
        site.finish(worker)
    ran_before = marks.count(site.marks)

    print("Migrating", file=sys.stderr)
    site.root, began = ROOT, time.time()
    site.migrate()
    ended = time.time()

    print("Running this checkout", file=sys.stderr)
    query(database, f"UPDATE {JOB} SET run_at = now() WHERE {among(ids['pay retrying'])}")
    site.finish(call(site, "ask_again", paid, list(replayed)))
    workers = [site.manage("runworker") for _ in range(2)]
    site.wait_until(lambda: marks.count(site.marks) > ran_before, 60)
    stop.touch()
    site.finish(web)
    requests = [line.split() for line in waits.read_text().splitlines()]
    of_site = [int(number) for number, _, _ in requests]
    whole = [*ids["pay queued"], *(number for number in of_site if number % 2)]
    resumed = [*ids["pay retrying"], *replayed]
    due = [*ids["pay queued"], *ids["plain queued"], *of_site, *resumed]
    site.wait_until(lambda: is_idle(database), 600, pause=1)
    for worker in workers:
        worker.terminate()
        site.finish(worker)

    faults = compare("runs", site.marks, due)
    faults += compare("effects", site.steps, [*whole, *(-number for number in whole + resumed)])
    if checksum(database, columns, at_rest) != before:
        faults.append("Jobs that had no reason to change have changed.")
    states = dict(query(database, f"SELECT state, count(*) FROM {JOB} GROUP BY state"))
    expected = {
        "succeeded": len(ids["plain succeeded"]) + len(ids["pay succeeded"]) + len(due),
        "scheduled": len(ids["plain scheduled"]),
        "dead": len(dead),
        "skipped": len(paid),
    }
    if Counter(states) != Counter(expected):
        faults.append(f"The jobs are {states}, and should be {expected}.")

    during = [float(took) for _, at, took in requests if began <= float(at) <= ended]
    return {
        "size of the database": size,
        "migrate, seconds": f"{ended - began:.1f}",
        "enqueues meanwhile": f"{len(during):,}",
        "their median, ms": f"{median(during) * 1000:,.1f}",
        "the longest, ms": f"{max(during) * 1000:,.0f}",
        "runs under 0.1.0": f"{ran_before:,}",
        "runs after the upgrade": f"{marks.count(site.marks) - ran_before:,}",
        "effects performed": f"{marks.count(site.steps):,}",
        "jobs at the end": f"{sum(states.values()):,}",
    }, faults


def is_idle(database: Database) -> bool:
    busy = "state IN ('queued', 'running', 'blocked') OR state = 'scheduled' AND run_at <= now()"
    replays = "django_deadletter_replay WHERE finished_at IS NULL"
    return not count(database, replays) and not count(database, f"{JOB} WHERE {busy}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=flags.count, default=1_000_000)
    jobs = parser.parse_args().jobs
    if jobs < 10_000:
        parser.error("--jobs must be 10000 or more, so that there are some of each kind")
    with (
        tempfile.TemporaryDirectory() as release,
        databases.postgres_server() as server,
        databases.postgres(server) as database,
        Site(deadletter, database) as site,
    ):
        report.print_conditions(server)
        check_out_release(Path(release))
        site.settings |= {"DEADLETTER": {"TASK_MODULES": [PROJECT]}, "ORIGINALS": ORIGINALS}
        figures, faults = upgrade(site, Path(release), jobs)
    rows = [list(row) for row in figures.items()]
    report.print_table(f"Upgrading {jobs:,} jobs from 0.1.0", ["measure", "figure"], rows)
    if faults:
        sys.exit("\n".join(faults))
    print("\nEvery job is there. Each that was due ran once, and no effect was repeated.")


if __name__ == "__main__":
    main()
