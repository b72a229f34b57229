"""
Our drains of no-op jobs and of jobs with two steps while a million jobs wait, in turns with the
same on empty tables.

Half of the million sleep, and half wait for an event each. All are due from tomorrow on. They and
their journal entries are written in SQL, and vacuumed as in `stored`. All rounds use that one
database.
"""

from functools import partial

from ..peers import OURS, deadletter
from ..support import databases, report
from ..support.run import Run
from .stored import EMPTY, drain_beside

WAITING = 1_000_000
TITLES = {"noop": "no-op jobs a second", "steps": "jobs with two steps a second"}
_FILL = """
    INSERT INTO django_deadletter_effect (kind, owner, task, name, name_digest, state, key, job_id,
        token, can_settle_itself, due_at, event)
    SELECT CASE WHEN n % 2 = 0 THEN 'event' ELSE 'sleep' END, 'job:' || n, '{task}', 'event:' || n,
        digest, 'waiting', '', n, 0, false, date_part('epoch', now()) + 86400 + n,
        CASE WHEN n % 2 = 0 THEN digest END
    FROM generate_series(1, {jobs}) AS n, encode(sha256(int8send(n)), 'hex') AS digest;

    INSERT INTO django_deadletter_job (task, state, has_effects, waits_in, run_at, payload)
    SELECT task, 'waiting', true, id, to_timestamp(due_at),
        '{{"args":[],"kwargs":{{"kind":"waits","number":' || job_id || '}}}}'
    FROM django_deadletter_effect ORDER BY id
"""


def measure(run: Run) -> list[report.Target]:
    waiting, targets = run.scaled(WAITING), []
    full = f"{waiting:,} waiting"
    with run.site(OURS, "waiting") as old:
        task = "benchmarks.app.on_deadletter.waits"
        databases.query(old.database, _FILL.format(jobs=waiting, task=task))
        databases.query(old.database, "VACUUM")
        for kind, title in TITLES.items():
            jobs = run.size(deadletter.JOBS[kind])
            rates = run.rounds([full, EMPTY], partial(drain_beside, run, old, kind, jobs))
            report.print_figures(f"By what waits: {title}", "ours", rates, ",.0f")
            targets += report.against(f"{title}, {full}", rates, "at least", EMPTY, 0.9, ours=full)
        if databases.count(old.database, "django_deadletter_job WHERE state = 'waiting'") < waiting:
            raise RuntimeError("Some of the jobs did not go on waiting.")
    return targets
