"""
Like the no-op drain, but each job commits one row with Django's ORM, in the same PostgreSQL.
Every row is checked to be there once.
"""

from ..support import report
from ..support.run import Run
from .noop import compare


def measure(run: Run) -> list[report.Target]:
    return compare(
        run, "insert", "jobs with one ORM insert a second", times=2.5, times_pgqueuer=1.25
    )
