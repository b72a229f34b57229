"""
Protected jobs drained a second by two worker processes: ours have an idempotency key and two
effects, and those of the peers with steps have two steps. Ours runs with each of `--threads`.

A step only writes its number to a file and returns a small result. Every step is checked to have
run once, and to be recorded as done. The peers record a step once, after it returns. We also
record that it started, before it is called.
"""

from statistics import median

from .. import peers
from ..peers import OURS
from ..support import drain, report
from ..support.run import Run

# By our threads: how many times the rate of the faster peer.
TARGETS = {1: 2.5, 8: 5}


def measure(run: Run) -> list[report.Target]:
    names = run.peers("protected")
    others = [name for name in names if name != OURS]
    ours = {f"{OURS}, --threads {n}": n for n in run.options.threads if OURS in names}

    def rate(case: str) -> float:
        name, options = (OURS, [ours[case]]) if case in ours else (case, [])
        peer = peers.load(name)
        jobs = run.size(peer.JOBS["protected"])
        with run.site(name) as site:
            drain.fill(peer, site, "protected", jobs)
            peer.start(site, "protected", *options)
            figure = drain.finish(site, "protected", jobs, peer.successes)
            if (done := peer.steps_done(site)) != 2 * jobs:
                raise RuntimeError(f"{name} recorded {done} of {2 * jobs} steps as done.")
        return figure

    rates = run.rounds([*ours, *others], rate)
    report.print_figures("Drained: jobs with two effects or steps a second", "queue", rates, ",.0f")
    faster = max(others, key=lambda name: median(rates[name]), default="")
    targets = []
    for case, threads in ours.items():
        if threads in TARGETS:
            title = f"protected jobs a second, --threads {threads}"
            targets += report.against(title, rates, "at least", faster, TARGETS[threads], case)
    return targets
