"""
The queries a second that two idle worker processes send, with all that comes with them.

PostgreSQL counts them, in pg_stat_statements: every statement that a client sends, BEGIN and
COMMIT included. For Celery it is the commands that Redis counts. A count does not depend on the
machine's load, so all queues idle at once, each on its own database, after running one job.
The rounds follow one another without a gap. The target is held against their mean, since a median
would hide work that is done only now and then.
"""

import time
from contextlib import ExitStack
from statistics import mean

from .. import peers
from ..support import marks, report
from ..support.databases import query
from ..support.run import Run
from ..support.site import Site

SECONDS = 10
SETTLE = 3


def queries(run: Run, name: str, site: Site) -> int:
    if hasattr(peer := peers.load(name), "commands"):
        return peer.commands(site)
    return query(
        run.server,
        f"""SELECT coalesce(sum(calls), 0)::int FROM pg_stat_statements
            JOIN pg_database ON oid = dbid WHERE datname = '{site.database["NAME"]}'""",
    )[0][0]


def measure(run: Run) -> list[report.Target]:
    query(run.server, "CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
    rates: dict[str, list[float]] = {name: [] for name in run.peers()}
    with ExitStack() as stack:
        sites = {}
        for number, name in enumerate(run.peers()):
            peer = peers.load(name)
            site = sites[name] = stack.enter_context(run.site(name, f"idle_{number}"))
            query(run.server, f"ALTER DATABASE idle_{number} SET compute_query_id = on")
            peer.start(site)
            site.finish(site.call(peer.enqueue_one, "noop", 0))
        for site in sites.values():
            site.wait_until(lambda site=site: marks.count(site.marks) > 0, timeout=60)
        time.sleep(SETTLE)

        def read() -> dict[str, tuple[int, float]]:
            return {name: (queries(run, name, sites[name]), time.monotonic()) for name in sites}

        before = read()
        for _ in range(run.options.rounds):
            time.sleep(run.scaled(SECONDS))
            after = read()
            for name, (count, at) in after.items():
                rates[name].append((count - before[name][0]) / (at - before[name][1]))
            before = after
        for name, site in sites.items():
            if not before[name][0] or any(each.poll() is not None for each in site.processes):
                raise RuntimeError(f"{name}: a worker exited, or the server counted nothing.")

    rows = [
        [name, f"{mean(each):.2f}", *report.spread(each, ".2f")] for name, each in rates.items()
    ]
    title = "queries a second when idle"
    report.print_table(title.capitalize(), ["queue", "mean", "median", "lowest", "highest"], rows)
    if peers.OURS not in rates:
        return []
    return [report.Target(f"{title}, mean", mean(rates[peers.OURS]), "at most", 2, "fixed")]
