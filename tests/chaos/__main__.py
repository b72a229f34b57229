"""Mixed jobs on real workers under faults, and then a check of every promise."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import django

_ROUTES = {"direct": "straight to PostgreSQL", "pgbouncer": "through PgBouncer in transaction mode"}
_SHOWN = 5


def _at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def _parse():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--seed", type=int, default=1, help="decides the jobs and the order of the faults")
    add("--jobs", type=_at_least(100), default=100_000, help="in each run")
    add("--seconds", type=_at_least(1), default=120, help="over which jobs and faults are spread")
    add("--lease", type=_at_least(1), default=3, help="the workers' LEASE")
    add("--route", choices=_ROUTES, help="only this one of the two runs")
    return vars(parser.parse_args())


def _report(findings):
    """Returns whether the run passed."""
    from .checker import RULES

    for title, counts in ("Faults dealt", findings.dealt), ("Seen", findings.seen):
        print(f"  {title}")
        for name, count in counts.items():
            print(f"    {count:>7,}  {name.replace('_', ' ')}")
    print("  Rules")
    for name in RULES | findings.violations:
        rows = findings.violations.get(name, [])
        print(f"    {'BROKEN' if rows else 'kept':>7}  {name}{f' ({len(rows)})' if rows else ''}")
        for row in rows[:_SHOWN]:
            print(f"{'':13}{row}")
    if missing := [name for name, count in findings.dealt.items() if not count]:
        print(f"  NEVER DEALT: {', '.join(missing)}")
    return not missing and not findings.violations


def main():
    options = _parse()
    only = options.pop("route")
    os.environ.update(DJANGO_SETTINGS_MODULE="tests.settings", TEST_DATABASE="postgres")
    sys.path.append(str(Path(__file__).parents[2] / "example_project"))
    django.setup()
    from tests.support.disks import can_make_disks
    from tests.support.network import find_pgbouncer

    from .run import Run

    if only != "direct" and not find_pgbouncer():
        sys.exit("PgBouncer is not installed. Install it, or pass --route direct.")
    if not can_make_disks():
        print("No disk is filled, because `unshare` cannot make a user namespace here.")
    failed = False
    for route in [only] if only else _ROUTES:
        print(f"{options['jobs']:,} jobs with seed {options['seed']}, {_ROUTES[route]}", flush=True)
        folder, began = Path(tempfile.mkdtemp(prefix="deadletter-chaos-")), time.monotonic()
        if _report(Run(folder, pooled=route == "pgbouncer", **options).carry_out()):
            shutil.rmtree(folder)
            print(f"  Passed in {time.monotonic() - began:.0f} s.", flush=True)
        else:
            failed = True
            print(f"  FAILED. The workers' logs and the database are in {folder}.", flush=True)
    sys.exit(failed)


main()
