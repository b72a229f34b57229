"""
Whether our worker's memory stays flat while it drains a million no-op jobs. It is done once.

The PSS of its process tree is read twice a second. Flat means that the median over the last fifth
of the jobs is at most a tenth above that over the first fifth. The worker is on its defaults, so
it replaces a child after CHILD_MAX_JOBS.
"""

from ..peers import OURS, deadletter
from ..support import drain, marks, report
from ..support.run import Run

JOBS = 1_000_000
FIFTHS = ["the first fifth", "the second", "the third", "the fourth", "the last fifth"]


def measure(run: Run) -> list[report.Target]:
    jobs = run.size(JOBS)
    sizes: dict[str, list[float]] = {}
    with run.site(OURS) as site:

        def sample() -> bool:
            started = marks.count(site.marks)
            if 0 < started < jobs:
                sizes.setdefault(FIFTHS[5 * started // jobs], []).append(site.memory())
            return started >= jobs

        drain.fill(deadletter, site, "noop", jobs)
        deadletter.start(site)
        site.wait_until(sample, timeout=60 + jobs / 20, pause=0.5 * min(1, 10 * jobs / JOBS))
        rate = drain.finish(site, "noop", jobs, deadletter.successes)
    title = f"MiB of PSS over {jobs:,} jobs"
    report.print_figures(f"{title}, drained at {rate:,.0f} a second", "jobs", sizes, ".1f")
    return report.against(title, sizes, "at most", FIFTHS[0], 1.1, ours=FIFTHS[-1])
