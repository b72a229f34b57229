"""Run one pass of the maintenance that every worker runs by itself."""

from argparse import ArgumentParser, Namespace

from ...maintenance import alerter, loading, services
from . import Report


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: this subcommand takes only the shared options."""


@loading.without_hanging()
def run(options: Namespace) -> Report:
    counts = services.run_once()
    for step, count in services.pace_replays().items():
        if count:
            counts[step] += count
    counts |= alerter.run_once()
    return Report(counts, [f"{step}: {count}" for step, count in counts.items()])
