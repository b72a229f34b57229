"""
Whether our worker's memory stays flat while it drains a million no-op jobs. It is done once.

The PSS of its process tree is read twice a second. Flat means that the median over the last fifth
of the jobs is at most a tenth above that over the first fifth. The worker is on its defaults, so
it replaces a child after CHILD_MAX_JOBS.
"""

from ..peers import OURS, deadletter
from ..support import databases, drain, marks, report
from ..support.run import Run

JOBS = 1_000_000
FIFTHS = ["the first fifth", "the second", "the third", "the fourth", "the last fifth"]
# In SQL, which takes a fraction of the time.
_FILL = """
    INSERT INTO django_deadletter_job (task, state, payload)
    SELECT 'benchmarks.app.tasks.perform', 'queued',
        '{{"args":[],"kwargs":{{"kind":"noop","number":' || n || '}}}}'
    FROM generate_series(0, {jobs} - 1) AS n;

    ANALYZE django_deadletter_job
"""


def measure(run: Run) -> list[report.Target]:
    jobs = run.size(JOBS)
    sizes: dict[str, list[float]] = {}
    with run.site(OURS) as site:

        def sample() -> bool:
            started = marks.count(site.marks)
            if 0 < started < jobs:
                sizes.setdefault(FIFTHS[5 * started // jobs], []).append(site.memory())
            return started >= jobs

        databases.query(site.database, _FILL.format(jobs=jobs))
        deadletter.start(site)
        site.wait_until(sample, timeout=60 + jobs / 20, pause=0.5 * min(1, 10 * jobs / JOBS))
        rate = drain.finish(site, "noop", jobs, deadletter.successes)
    title = f"MiB of PSS over {jobs:,} jobs"
    report.print_figures(f"{title}, drained at {rate:,.0f} a second", "jobs", sizes, ".1f")
    return report.against(title, sizes, "at most", FIFTHS[0], 1.1, ours=FIFTHS[-1])
