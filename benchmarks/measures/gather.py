"""
A gather of 100,000 no-op members, in turns with a plain drain of as many jobs.

The gather's clock runs from the start of its first member until its parent's success has committed.
Like the drain's, it leaves the enqueueing out.

Memory and writes are measured apart, once for that gather and once for one of half its size. The
PSS of the worker's process tree is read five times a second, from before the enqueueing to the end.
A trigger counts the updates of the parent's row and of its entry, the only rows that members share.
"""

from ..peers import OURS, deadletter
from ..support import databases, drain, marks, report
from ..support.run import Run
from ..support.site import Site

MEMBERS = 100_000
_COUNT_WRITES = """
    CREATE SEQUENCE writes;
    CREATE FUNCTION count_write() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM nextval('writes'); RETURN NULL; END $$;
    CREATE TRIGGER count_write AFTER UPDATE ON django_deadletter_job
        FOR EACH ROW WHEN (NEW.parent IS NULL) EXECUTE FUNCTION count_write();
    CREATE TRIGGER count_write AFTER UPDATE ON django_deadletter_effect
        FOR EACH ROW EXECUTE FUNCTION count_write()
"""


def enqueue(members: int) -> None:
    from ..app.on_deadletter import gathers

    gathers.enqueue(members)


def _start(site: Site, members: int) -> None:
    site.finish(site.call(enqueue, members))
    deadletter.start(site)


def _finish(site: Site, members: int) -> float:
    """Wait for the parent, and check that it went on once, after all its members."""

    def outcomes(site: Site) -> tuple[int, float]:
        succeeded, ended = deadletter.successes(site) if marks.count(site.steps) else (0, 0.0)
        return succeeded - 1, ended

    rate = drain.finish(site, "noop", members, outcomes)
    if (counts := [mark.number for mark in marks.read(site.steps)]) != [members]:
        raise RuntimeError(f"A gather of {members} went on with the counts {counts}.")
    return rate


def _peak_and_writes(run: Run, members: int) -> tuple[float, int]:
    sizes = []
    with run.site(OURS) as site:

        def sample() -> bool:
            sizes.append(site.memory())
            return marks.count(site.steps) > 0

        databases.query(site.database, _COUNT_WRITES)
        _start(site, members)
        site.wait_until(sample, timeout=60 + members / 20, pause=0.2)
        _finish(site, members)
        return max(sizes), databases.query(site.database, "SELECT last_value FROM writes")[0][0]


def measure(run: Run) -> list[report.Target]:
    members = run.size(MEMBERS)
    whole, half = f"a gather of {members:,}", f"a gather of {members // 2:,}"

    def rate(case: str) -> float:
        with run.site(OURS) as site:
            if case != whole:
                return drain.drain(deadletter, site, "noop", members)
            _start(site, members)
            return _finish(site, members)

    rates = run.rounds([whole, "plain jobs"], rate)
    report.print_figures("No-op jobs a second, as members and not", "ours", rates, ",.0f")
    costs = {half: _peak_and_writes(run, members // 2), whole: _peak_and_writes(run, members)}
    rows = [[case, f"{peak:.1f}", f"{writes:,}"] for case, (peak, writes) in costs.items()]
    report.print_table("What a gather costs", ["ours", "peak MiB of PSS", "shared writes"], rows)
    peaks = {case: [peak] for case, (peak, _) in costs.items()}
    writes = "writes to a gather's shared rows", costs[whole][1]
    return [
        *report.against("members a second", rates, "at least", "plain jobs", 0.7, ours=whole),
        *report.against("a gather's peak MiB of PSS", peaks, "at most", half, 1.1, ours=whole),
        report.Target(*writes, "at most", members / 1000, "one for 1,000 members"),
    ]
