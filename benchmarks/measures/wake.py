"""
Milliseconds from just before `send_event` until the waiting handler is past its `wait_for`, in
turns with our time from enqueue to start.

Every job already waits for an event of its own. The events are sent as `latency` enqueues its jobs.
"""

from ..peers import OURS, deadletter
from ..support import databases, drain, report
from ..support.run import Run
from . import latency

EVENT, ENQUEUE = "event to resumed handler", "enqueue to start"
_WAITING = "django_deadletter_job WHERE state = 'waiting'"


def send(jobs: int) -> list[float]:
    from django_deadletter import send_event

    return latency.at_random_moments(lambda number: send_event(f"event:{number}", number), jobs)


def measure(run: Run) -> list[report.Target]:
    jobs = latency.WARM_UP + run.size(latency.JOBS)

    def once(case: str) -> dict[str, float]:
        with run.site(OURS) as site:
            deadletter.start(site)
            if case == EVENT:
                site.finish(site.call(deadletter.enqueue, "waits", jobs))
                site.wait_until(lambda: databases.count(site.database, _WAITING) == jobs, 60)
            sent = site.ask(send, jobs) if case == EVENT else site.ask(latency.send, OURS, jobs)
            drain.finish(site, "noop", jobs, deadletter.successes)
            return latency.percentiles(site, sent)

    rounds = run.rounds([EVENT, ENQUEUE], once)
    p50, p99 = (
        {case: [each[figure] for each in rounds[case]] for case in rounds}
        for figure in ("p50", "p99")
    )
    report.print_figures("Idle workers: ms, p50", "ours", p50, ",.2f")
    report.print_figures("Idle workers: ms, p99", "ours", p99, ",.2f")
    return report.against(f"ms from {EVENT}, p50", p50, "at most", ENQUEUE, 2, ours=EVENT)
