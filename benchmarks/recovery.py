"""How soon a job starts again after its worker got SIGKILL: python -m benchmarks.recovery"""

import argparse
import random
import sys
import time
from functools import partial

from django_deadletter.core.conf import Config

from .peers import deadletter
from .support import databases, flags, marks, report
from .support.site import Site


def recover(site: Site) -> float:
    """Seconds from the kill until a worker that was already running starts the job."""
    site.finish(site.call(deadletter.enqueue, "hang", 1))
    victim = deadletter.start(site)
    site.wait_until(lambda: marks.count(site.marks) > 0, timeout=60)
    deadletter.start(site)
    site.wait_until(lambda: site.log.read_text().count(" started") == 2, timeout=60)
    # The wait depends on where between two heartbeats the kill falls.
    time.sleep(random.uniform(0, Config().LEASE / 3))

    killed = time.time()
    site.kill(victim)
    site.wait_until(lambda: marks.count(site.marks) > 1, timeout=180)
    starts = [mark.at - killed for mark in marks.read(site.marks)]
    if len(starts) != 2 or starts[1] < 0:
        raise RuntimeError(f"Expected one start before the kill and one after it, got {starts}.")
    return starts[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rounds", type=flags.count, default=3, help="kills on each database")
    rounds = parser.parse_args().rounds

    with databases.postgres_server() as server:
        report.print_conditions(server)
        makers = {"SQLite": databases.sqlite, "PostgreSQL": partial(databases.postgres, server)}
        waits: dict[str, list[float]] = {name: [] for name in makers}
        for turn in range(rounds):
            for name, make in makers.items():
                with make() as database, Site(deadletter, database) as site:
                    site.migrate()
                    waits[name].append(recover(site))
                print(f"round {turn + 1}, {name}: {waits[name][-1]:.1f}", file=sys.stderr)
    report.print_table(
        f"Seconds from SIGKILL until the job starts again, on default settings (rounds: {rounds})",
        ["database", "median", "min", "max"],
        [[name, *report.spread(figures, ".1f")] for name, figures in waits.items()],
    )


if __name__ == "__main__":
    main()
