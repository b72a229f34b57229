"""
No-op jobs drained a second by 1 to 16 of our workers on one database, each with one child.

So many take long to start, so here they are running before the jobs are committed, all at once.
With fewer cores than workers, this shows what their contention costs, not what more machines give.
"""

from django.db import transaction

from ..peers import OURS, deadletter
from ..support import drain, report
from ..support.run import Run

JOBS = 15_000


def enqueue_at_once(jobs: int) -> None:
    with transaction.atomic():
        deadletter.enqueue("noop", jobs)


def measure(run: Run) -> list[report.Target]:
    jobs = run.size(JOBS)

    def rate(workers: str) -> float:
        with run.site(OURS) as site:
            for _ in range(int(workers)):
                site.manage("runworker", "--processes", "1")
            site.wait_until(lambda: site.log.read_text().count(" started") >= int(workers), 120)
            site.finish(site.call(enqueue_at_once, jobs))
            return drain.finish(site, "noop", jobs, deadletter.successes)

    rates = run.rounds(map(str, run.options.workers), rate)
    report.print_figures("No-op jobs a second, by our workers", "workers", rates, ",.0f")
    return []
