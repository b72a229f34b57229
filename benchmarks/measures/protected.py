"""
Protected jobs drained a second by two worker processes: ours have an idempotency key and two
effects, and those of the peers with steps have two steps. We also run the peers' job, with two
steps and no key. Ours run with each of `--threads`.

A step only writes its number to a file and returns a small result. Every step is checked to have
run once, and to be recorded as done. The peers record a step once, after it returns. So do we,
in a transaction that we open before it. For an effect we also record that it started.
"""

from statistics import median

from .. import peers
from ..peers import OURS
from ..support import drain, report
from ..support.run import Run

# By our kind of job and our threads: how many times the rate of the faster peer.
TARGETS = {("protected", 1): 2.5, ("protected", 8): 5, ("steps", 1): 2, ("steps", 8): 2}
TITLES = {"protected": "protected jobs a second", "steps": "jobs with two steps a second"}


def measure(run: Run) -> list[report.Target]:
    names = run.peers("protected")
    others = [name for name in names if name != OURS]
    ours = {
        f"{OURS}, {kind}, --threads {threads}": (kind, threads)
        for kind in TITLES
        for threads in run.options.threads
        if OURS in names
    }

    def rate(case: str) -> float:
        name, kind, *options = (OURS, *ours[case]) if case in ours else (case, "protected")
        peer = peers.load(name)
        jobs = run.size(peer.JOBS[kind])
        with run.site(name) as site:
            drain.fill(peer, site, kind, jobs)
            peer.start(site, kind, *options)
            figure = drain.finish(site, kind, jobs, peer.successes)
            if (done := peer.steps_done(site)) != 2 * jobs:
                raise RuntimeError(f"{name} recorded {done} of {2 * jobs} steps as done.")
        return figure

    rates = run.rounds([*ours, *others], rate)
    report.print_figures("Drained: jobs with two effects or steps a second", "queue", rates, ",.0f")
    faster = max(others, key=lambda name: median(rates[name]), default="")
    targets = []
    for case, (kind, threads) in ours.items():
        if times := TARGETS.get((kind, threads)):
            title = f"{TITLES[kind]}, --threads {threads}"
            targets += report.against(title, rates, "at least", faster, times, case)
    return targets
