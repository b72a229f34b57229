"""Delete all that is past its period in RETENTION, as every worker does by itself."""

from argparse import ArgumentParser, Namespace

from ...store import retention
from . import Report
from ._terminal import progress, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only count what is due now")


def run(options: Namespace) -> Report:
    counts = {
        rule.name: retention.count(rule) if options.dry_run else _prune(rule)
        for rule in retention.RULES
    }
    rows = [(name.replace("_", " "), count) for name, count in counts.items()]
    lines = table(["what", "would go" if options.dry_run else "deleted"], rows)
    return Report({"dry_run": options.dry_run, **counts}, lines)


def _prune(rule: retention.Rule) -> int:
    total = 0
    with progress(None, retention.count(rule), rule.name) as bar:
        while pruned := retention.prune_batch(rule):
            total += pruned
            bar.update(pruned)
    return total
