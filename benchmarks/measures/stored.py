"""
Our no-op drain with a million finished and a million future jobs stored, in turns with one on
empty tables.

The stored jobs are written in SQL, and the table is vacuumed as autovacuum would have left it.
They finished over the last six days, so none is due for pruning, and the others are due from
tomorrow on. All rounds use that one database, so each also meets what the earlier ones left.
"""

from functools import partial

from ..peers import OURS, deadletter
from ..support import databases, drain, report
from ..support.run import Run
from ..support.site import Site

STORED = 1_000_000
EMPTY = "empty tables"
_FILL = """
    INSERT INTO django_deadletter_job (task, state, attempts, finished_at, payload)
    SELECT 'benchmarks.app.tasks.perform', 'succeeded', 1,
        now() - interval '6 days' * (1 - n / {jobs}.0), '{payload}'
    FROM generate_series(1, {jobs}) AS n;

    INSERT INTO django_deadletter_job (task, state, scheduled_at, run_at, payload)
    SELECT 'benchmarks.app.tasks.perform', 'scheduled', due, due, '{payload}'
    FROM generate_series(1, {jobs}) AS n,
        LATERAL (SELECT now() + interval '1 day' + n * interval '1 second' AS due) AS job
"""
_PAYLOAD = '{"args":[],"kwargs":{"kind":"noop","number":-1}}'


def drain_beside(run: Run, old: Site, kind: str, jobs: int, case: str) -> float:
    """Jobs a second beside what `old` has stored, or on new tables if the case is `EMPTY`."""
    if case == EMPTY:
        with run.site(OURS) as site:
            return drain.drain(deadletter, site, kind, jobs)
    [(last,)] = databases.query(old.database, "SELECT max(id) FROM django_deadletter_job")
    new = f"{deadletter.SUCCEEDED} AND id > {last}"
    old.marks.write_bytes(b"")
    old.steps.write_bytes(b"")
    drain.fill(deadletter, old, kind, jobs)
    deadletter.start(old)
    return drain.finish(old, kind, jobs, lambda _: databases.committed(old.database, new))


def measure(run: Run) -> list[report.Target]:
    jobs, stored = run.size(deadletter.JOBS["noop"]), run.scaled(STORED)
    full = f"{stored:,} finished and {stored:,} future"
    with run.site(OURS, "stored") as old:
        databases.query(old.database, _FILL.format(jobs=stored, payload=_PAYLOAD))
        databases.query(old.database, "VACUUM")
        rates = run.rounds([full, EMPTY], partial(drain_beside, run, old, "noop", jobs))
    report.print_figures("No-op jobs a second, by what is stored", "ours", rates, ",.0f")
    title = f"no-op jobs a second, {2 * stored:,} stored"
    return report.against(title, rates, "at least", EMPTY, 0.8, ours=full)
