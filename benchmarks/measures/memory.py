"""
The memory of two worker processes and all that comes with them: supervisors, pollers and the like.

It is the sum of their PSS, which counts a shared page once, read at the end of each round of the
latency measure. So every queue has run the same jobs, and none holds a large prefetched batch.
Every worker has Django loaded, since the jobs use it. PostgreSQL and Redis are not counted.
"""

from ..support import report
from ..support.run import Run
from .latency import trickle


def measure(run: Run) -> list[report.Target]:
    title, sizes = "MiB of PSS", trickle(run)["MiB"]
    report.print_figures(f"The workers' process trees: {title}", "queue", sizes, ".1f")
    return report.against(title, sizes, "at most", "pgqueuer", 1.25)
