"""
Measure django-deadletter beside other queues, and end with a table of its targets.
Each measure's file in benchmarks/measures/ gives its method.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from . import measures, peers
from .measures.options import KINDS
from .support import databases, flags, report
from .support.run import Run
from .support.site import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("measures", nargs="*", choices=measures.NAMES, help="default: all")
    add("--peers", nargs="+", choices=peers.NAMES, default=peers.NAMES, help="default: all")
    add("--rounds", type=flags.count, default=3, help="default: 3")
    add("--scale", type=flags.factor, default=1.0, help="multiplies every size, as in 0.1 or 5")
    add("--jobs", type=flags.count, help="jobs in each measurement, for every queue alike")
    add("--workers", nargs="+", type=flags.count, default=[1, 2, 4, 8, 16], help="for `workers`")
    add("--threads", nargs="+", type=flags.count, default=[1, 8], help="ours, for `protected`")
    add("--kinds", nargs="+", choices=KINDS, default=KINDS, help="for `options`")
    add(
        "--environments", type=Path, default=ROOT / ".venv-bench", help="where queues are installed"
    )
    options = parser.parse_args()
    if options.jobs == 1:
        parser.error("--jobs must be 2 or more")

    targets = []
    with databases.postgres_server() as server:
        run = Run(server, options)
        # A failed installation should not wait until the middle of the run.
        with ThreadPoolExecutor() as installers:
            list(installers.map(run.python, set(options.peers)))
        report.print_conditions(server)
        print(f"Rounds: {options.rounds}. The peers' versions are in benchmarks/versions.txt.")
        for name in options.measures or measures.NAMES:
            began = time.monotonic()
            targets += import_module(f"{measures.__name__}.{name}").measure(run)
            print(f"\n{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if targets:
        report.print_targets(targets)


main()
