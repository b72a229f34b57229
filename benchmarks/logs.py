"""
What a job's log and its parent cost, in CPU time: python -m benchmarks.logs

One process enqueues and runs the jobs, and its database connection's time is added to its own.
It needs Linux.
"""

import time
from collections import defaultdict
from pathlib import Path

from .peers import deadletter
from .support import databases, report
from .support.site import Site

JOBS, ROUNDS = 3000, 9
# The parent's id, how many lines the job logs, and whether it fails.
CASES = {
    "a success": (None, 0, False),
    "a success with a parent": ("1", 0, False),
    "a success with 10 lines": (None, 10, False),
    "a failure": (None, 0, True),
    "a failure with 10 lines": (None, 10, True),
}


def measure() -> dict[str, list[float]]:
    from django.db import connection
    from django.utils import timezone

    from django_deadletter import enqueue_many
    from django_deadletter.client.context import CurrentJob, running_as
    from django_deadletter.execution.logs import replace_djangos_lines
    from django_deadletter.execution.run import Host, Run
    from django_deadletter.store import claims, outcomes

    from .app.on_deadletter import logs

    replace_djangos_lines()
    cursor = connection.cursor()
    (pid,) = cursor.execute("SELECT pg_backend_pid()").fetchone()

    def now() -> float:
        theirs = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
        return (time.process_time_ns() + theirs) / 1000 / JOBS

    times = defaultdict(list)
    for case, (parent, lines, fails) in [*CASES.items()] * ROUNDS:
        cursor.execute("TRUNCATE django_deadletter_job CASCADE")
        began = now()
        with running_as(CurrentJob(parent, logs.module_path, 1, timezone.now())):
            enqueue_many(logs, [{"lines": lines, "fails": fails}] * JOBS)
        enqueued = now()
        while batch := claims.take("benchmark", (), 1000, range(1))[0]:
            outcomes.record([Run(claim, Host()).execute() for claim in batch])
        times[f"{case}: run"].append(now() - enqueued)
        if not (lines or fails):
            times[f"{case}: bulk enqueue"].append(enqueued - began)
    return times


def main() -> None:
    # `Site.ask` would look for it in `__main__`.
    from .logs import measure

    with (
        databases.postgres_server() as server,
        databases.postgres(server) as database,
        Site(deadletter, database) as site,
    ):
        report.print_conditions(server)
        site.migrate()
        report.print_figures("Microseconds for each job", "case", site.ask(measure), ".1f")


if __name__ == "__main__":
    main()
