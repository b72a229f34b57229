"""
What each of our options costs: a drain of jobs that have it, in the same rounds as drains of
plain jobs, because a machine's speed drifts within minutes. The worker is on its defaults.

The atomic job inserts one row, and the others do nothing. Every job has an idempotency key of its
own, or takes the next ordering or fair key in turn. Each ordering key's jobs are checked to have
started in order.
"""

from ..peers import OURS, deadletter
from ..support import report
from ..support.drain import drain
from ..support.run import Run

# For each kind of job: what it is, a plain kind, and the share of that one's rate to reach.
TARGETS = {
    "keyed": ("jobs with an idempotency key", "noop", 0.5),
    "fair": ("jobs of 1,000 fair keys", "noop", 0.5),
    "ordered": ("jobs of 50 ordering keys", "noop", 0.15),
    "serial": ("jobs of one ordering key", "insert", 0.25),
    "atomic": ("atomic jobs with one insert", "insert", 0.6),
}
KINDS = ["noop", "insert", *TARGETS]


def measure(run: Run) -> list[report.Target]:
    def rate(kind: str) -> float:
        with run.site(OURS) as site:
            return drain(deadletter, site, kind, run.size(deadletter.JOBS[kind]))

    rates = run.rounds(run.options.kinds, rate)
    report.print_figures("Jobs drained a second, by their options", "ours", rates, ",.0f")
    return [
        target
        for kind, (title, plain, share) in TARGETS.items()
        for target in report.against(f"{title} a second", rates, "at least", plain, share, kind)
    ]
