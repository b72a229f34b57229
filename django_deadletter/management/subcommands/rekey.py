"""Encrypt every stored secret with the newest key, also those that are still in clear."""

from argparse import ArgumentParser, Namespace

from ...store.rekeying import rekey
from . import Exit, Report


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: this subcommand takes only the shared options."""


def run(options: Namespace) -> Report:
    counts = rekey()
    lines = [f"{name}: {count}" for name, count in counts.items()]
    if counts["unreadable"]:
        problem = (
            "Some values cannot be decrypted with any current key. They were left as they are."
        )
        return Report(counts, lines, Exit.LEFT_OUT, problem)
    return Report(counts, lines)
