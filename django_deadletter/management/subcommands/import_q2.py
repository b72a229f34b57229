"""Make dead letters of the failures that django-q2 recorded before its bridge was switched on."""

from argparse import ArgumentParser, Namespace

from django.apps import apps
from django.core.management import CommandError

from . import Exit, Report
from ._terminal import progress

_APP = "django_deadletter.bridges.q2"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only say what would be imported")


def run(options: Namespace) -> Report:
    if not apps.is_installed(_APP):
        raise CommandError(f'This needs "{_APP}" in INSTALLED_APPS.')
    from ...bridges.q2 import importing

    counts, left_out = dict.fromkeys(("imported", "known", "retrying"), 0), []
    for found in progress(importing.import_failures(options.dry_run), importing.count(), "rows"):
        if found.kind in counts:
            counts[found.kind] += 1
        else:
            left_out.append({"id": found.id, "why": found.why})
    lines = [
        f"{'Would be imported' if options.dry_run else 'Imported'}: {counts['imported']:,}",
        f"Already known: {counts['known']:,}",
        f"Still being retried: {counts['retrying']:,}",
        f"Left out: {len(left_out):,}",
        *(f"  {row['id']}: {row['why']}" for row in left_out),
    ]
    data = {"dry_run": options.dry_run, **counts, "left_out": left_out}
    if left_out:
        return Report(data, lines, Exit.LEFT_OUT, "Some failures stay in django-q2 alone.")
    return Report(data, lines)
