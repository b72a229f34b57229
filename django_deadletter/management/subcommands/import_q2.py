"""Make dead letters of django-q2's earlier failures, or move its schedules here."""

from argparse import ArgumentParser, Namespace

from django.apps import apps
from django.core.management import CommandError

from . import Exit, Report
from ._terminal import progress

_APP = "django_deadletter.bridges.q2"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only say what would be imported")
    parser.add_argument(
        "--schedules",
        action="store_true",
        help="import its schedules in place of its failures, and stop them in django-q2",
    )


def run(options: Namespace) -> Report:
    if not apps.is_installed(_APP):
        raise CommandError(f'This needs "{_APP}" in INSTALLED_APPS.')
    return _schedules(options) if options.schedules else _failures(options)


def _schedules(options: Namespace) -> Report:
    from ...bridges.q2 import schedules

    found = list(progress(schedules.import_schedules(options.dry_run), schedules.count(), "rows"))
    counts = {k: sum(row.kind == k for row in found) for k in ("imported", "known", "stopped")}
    left_out = [row for row in found if row.kind == "left_out"]
    changed = [row for row in found if row.kind == "imported" and row.why]
    verb = "Would be imported" if options.dry_run else "Imported, and stopped in django-q2"
    lines = [
        f"{verb}: {counts['imported']:,}",
        *(f"  {row.name}: {row.why}" for row in changed),
        f"Already imported: {counts['known']:,}",
        f"With no runs left: {counts['stopped']:,}",
        f"Left out: {len(left_out):,}",
        *(f"  {row.name}: {row.why}" for row in left_out),
    ]
    data = {
        "dry_run": options.dry_run,
        **counts,
        "changed": [{"id": row.id, "why": row.why} for row in changed],
        "left_out": [{"id": row.id, "why": row.why} for row in left_out],
    }
    if left_out:
        return Report(data, lines, Exit.LEFT_OUT, "Some schedules still run in django-q2.")
    return Report(data, lines)


def _failures(options: Namespace) -> Report:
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
