"""
Our drains on a SQLite file with the options that the deployment guide asks for. Commits are synced.

SQLite does not record when a commit happened, so the clock stops when the last success is seen.
That is looked for every 10 ms once every job has started.
"""

from ..peers import OURS, deadletter
from ..support import databases, report
from ..support.drain import drain
from ..support.run import Run
from ..support.site import Site

JOBS = {"noop": 12_000, "insert": 1_500}
OPTIONS = {
    "transaction_mode": "IMMEDIATE",
    "timeout": 30,
    "init_command": "PRAGMA journal_mode=WAL",
}


def measure(run: Run) -> list[report.Target]:
    def rate(kind: str) -> float:
        with (
            databases.sqlite() as database,
            Site(deadletter, {**database, "OPTIONS": OPTIONS}, run.python(OURS)) as site,
        ):
            site.migrate()
            return drain(deadletter, site, kind, run.size(JOBS[kind]))

    report.print_figures("Jobs drained a second on SQLite", "ours", run.rounds(JOBS, rate), ",.0f")
    return []
