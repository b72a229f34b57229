"""
Jobs enqueued a second by one process, with no worker running, after a few that warm it up.

Single: one call and one commit for each job. Bulk: one call for them all, for the queues that have
such a call, with the making of its arguments. The stored jobs are counted afterwards.
A Celery enqueue waits for no disk: see its file in peers/.
"""

import time

from .. import peers
from ..support import report
from ..support.run import Run

SINGLE = 1_000
WARM_UP = 20


def time_enqueues(name: str, single: int, bulk: int) -> dict[str, float]:
    peer = peers.load(name)
    for number in range(WARM_UP):
        peer.enqueue_one("noop", number)
    began = time.perf_counter()
    for number in range(single):
        peer.enqueue_one("noop", number)
    rates = {"single": single / (time.perf_counter() - began)}
    if bulk:
        began = time.perf_counter()
        peer.enqueue("noop", bulk)
        rates["bulk"] = bulk / (time.perf_counter() - began)
    return rates


def measure(run: Run) -> list[report.Target]:
    def once(name: str) -> dict[str, float]:
        peer = peers.load(name)
        single, bulk = run.size(SINGLE), peer.BULK and run.size(peer.BULK)
        with run.site(name) as site:
            rates = site.ask(time_enqueues, name, single, bulk)
            if (stored := peer.stored(site)) != WARM_UP + single + bulk:
                raise RuntimeError(f"{name} stored {stored} of {WARM_UP + single + bulk} jobs.")
        return rates

    rounds, targets = run.rounds(run.peers(), once), []
    for way, rival in ("single", "django-q2"), ("bulk", "pgqueuer"):
        title = f"{way} enqueues a second"
        rates = {name: [r[way] for r in each] for name, each in rounds.items() if way in each[0]}
        report.print_figures(title.capitalize(), "queue", rates, ",.0f")
        targets += report.against(title, rates, "at least", rival)
    return targets
