"""Write dead letters, redacted, as CSV or JSON Lines."""

from argparse import ArgumentParser, Namespace

from django.core.management import CommandError

from ...monitoring.inspection import export
from . import Report, _listing
from ._choosing import counted
from ._terminal import progress


def add_arguments(parser: ArgumentParser) -> None:
    _listing.add_arguments(parser)
    add = parser.add_argument
    add("--format", choices=export.FORMATS, help="default: csv, or jsonl with --json")
    add("--output", metavar="FILE", help="a new file to write, in place of the standard output")


def run(options: Namespace) -> Report:
    ids = [*_listing.matching(options).values_list("pk", flat=True)]
    rows = progress(export.records(ids), len(ids), "Exporting")
    lines = export.lines(rows, options.format or ("jsonl" if options.json else "csv"))
    if options.output is None:
        return Report(None, [], stream=lines)
    try:
        with open(options.output, "x", encoding="utf-8", newline="") as file:
            file.writelines(lines)
    except OSError as error:
        raise CommandError(f"Cannot write {options.output}: {error.strerror}.") from None
    data = {"exported": len(ids), "output": options.output}
    return Report(data, [f"Wrote {counted(len(ids))} to {options.output}."])
