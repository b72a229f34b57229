"""
Milliseconds from just before the call that enqueues a job until its first line runs.

Two worker processes wait on an empty queue. Another process enqueues single no-op jobs, 10 to
20 ms apart, at random moments that are the same for every queue. It does not wait for a job
to start, because that would fall into step with a queue that polls. The first jobs warm up
connections and imports and are left out. The percentiles are taken in each round.

Queues that poll keep their default intervals, here and in the count of an idle worker's queries:
a shorter one would improve this figure at the cost of that one.
"""

import random
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import quantiles

from django.conf import settings

from .. import peers
from ..support import drain, marks, report
from ..support.run import Run
from ..support.site import Site

JOBS = 200
WARM_UP = 15


def send(name: str, jobs: int) -> list[float]:
    return at_random_moments(partial(peers.load(name).enqueue_one, "noop"), jobs)


def at_random_moments(start_job: Callable[[int], object], jobs: int) -> list[float]:
    """Call it with each job's number, and return the times of the calls."""
    gaps, sent = random.Random(0), []
    for number in range(jobs):
        sent.append(time.time())
        start_job(number)
        if not number:
            _wait_for_workers()
        time.sleep(gaps.uniform(0.010, 0.020))
    return sent


def _wait_for_workers() -> None:
    deadline = time.monotonic() + 60
    while not marks.count(Path(settings.MARKS)):
        if time.monotonic() > deadline:
            raise TimeoutError("No worker took the first job.")
        time.sleep(0.02)
    # For the worker that did not take it.
    time.sleep(0.3)


def percentiles(site: Site, sent: list[float]) -> dict[str, float]:
    waits = [1000 * (at - sent[n]) for n, at in marks.read(site.marks) if n >= WARM_UP]
    cuts = quantiles(waits, n=100, method="inclusive")
    return {"p50": cuts[49], "p99": cuts[98]}


@cache
def trickle(run: Run) -> dict[str, dict[str, list[float]]]:
    """Each queue's p50, p99 and MiB afterwards, by figure and then by queue."""
    jobs = WARM_UP + run.size(JOBS)

    def once(name: str) -> dict[str, float]:
        peer = peers.load(name)
        with run.site(name) as site:
            peer.start(site)
            sent = site.ask(send, name, jobs)
            site.wait_until(lambda: marks.count(site.marks) >= jobs, timeout=60)
            memory = site.memory()
            drain.finish(site, "noop", jobs, peer.successes)
            return {**percentiles(site, sent), "MiB": memory}

    rounds = run.rounds(run.peers(), once)
    return {
        figure: {name: [each[figure] for each in rounds[name]] for name in rounds}
        for figure in ("p50", "p99", "MiB")
    }


def measure(run: Run) -> list[report.Target]:
    targets = []
    for percentile in "p50", "p99":
        title, waits = f"ms from enqueue to start, {percentile}", trickle(run)[percentile]
        report.print_figures(f"Idle workers: {title}", "queue", waits, ",.2f")
        targets += report.against(title, waits, "at most", "pgqueuer")
    return targets
