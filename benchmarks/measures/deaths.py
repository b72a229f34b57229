"""
Failing jobs that our worker turns into dead letters a second. The target comes from no-op drains
in the same rounds, because a machine's speed drifts within minutes.

Each job raises InvalidInput, which is not retried, with a message of its own. The worker logs as
it does by default, to a file. The clock stops at the commit of the last dead letter.
"""

from ..peers import OURS, deadletter
from ..support import databases, drain, report
from ..support.run import Run
from ..support.site import Site

JOBS = 6_000


def letters(site: Site) -> tuple[int, float]:
    return databases.committed(site.database, "django_deadletter_deadletter")


def measure(run: Run) -> list[report.Target]:
    def rate(case: str) -> float:
        with run.site(OURS) as site:
            if case == "no-op jobs":
                return drain.drain(deadletter, site, "noop", run.size(deadletter.JOBS["noop"]))
            drain.fill(deadletter, site, "fail", run.size(JOBS))
            deadletter.start(site)
            return drain.finish(site, "fail", run.size(JOBS), letters)

    rates = run.rounds(["failing jobs", "no-op jobs"], rate)
    report.print_figures("Failing jobs turned into dead letters a second", "ours", rates, ",.0f")
    return report.against(
        "dead letters a second", rates, "at least", "no-op jobs", 0.25, ours="failing jobs"
    )
