"""
No-op jobs drained a second by two worker processes. support/drain.py says how a drain is timed.

Each queue gets as many jobs as it drains in a few seconds; `--jobs` gives all the same number.
Every peer but pgqueuer counts as a Django peer, so Celery does, although it is less durable.
"""

from statistics import median

from .. import peers
from ..support import report
from ..support.drain import drain
from ..support.run import Run


def measure(run: Run) -> list[report.Target]:
    return compare(run, "noop", "no-op jobs a second", times=10, times_pgqueuer=1.5)


def compare(
    run: Run, kind: str, title: str, times: float, times_pgqueuer: float
) -> list[report.Target]:
    sizes = {name: run.size(peers.load(name).JOBS[kind]) for name in run.peers(kind)}

    def rate(name: str) -> float:
        with run.site(name) as site:
            return drain(peers.load(name), site, kind, sizes[name])

    rates = run.rounds(sizes, rate)
    rows = [[name, f"{sizes[name]:,}", *report.spread(rates[name], ",.0f")] for name in rates]
    report.print_table(f"Drained: {title}", ["queue", "jobs", "median", "lowest", "highest"], rows)
    django = rates.keys() - {peers.OURS, "pgqueuer"}
    fastest = max(django, key=lambda name: median(rates[name]), default="")
    return [
        *report.against(title, rates, "at least", fastest, times),
        *report.against(title, rates, "at least", "pgqueuer", times_pgqueuer),
    ]
