"""
A drain of jobs that wait 50 ms, as for another service, by two processes with 25 threads each.
No queue can pass 1,000 a second. django-q2 and django-tasks-db have no threads and are left out.
"""

from .. import peers
from ..support import report
from ..support.drain import drain
from ..support.run import Run


def measure(run: Run) -> list[report.Target]:
    def rate(name: str) -> float:
        peer = peers.load(name)
        with run.site(name) as site:
            return drain(peer, site, "sleep", run.size(peer.JOBS["sleep"]))

    rates = run.rounds(run.peers("sleep"), rate)
    most = 2 * peers.THREADS / peers.SLEEP
    title = f"Jobs that wait {peers.SLEEP * 1000:.0f} ms, drained a second, of {most:,.0f} possible"
    report.print_figures(title, "queue", rates, ",.0f")
    return []
