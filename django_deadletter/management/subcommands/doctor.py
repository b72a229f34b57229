"""Read the code and the history, and say what will go wrong and how to fix it."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from textwrap import wrap

from django.core.management import CommandError

from ...monitoring import doctor
from . import Exit, Report

_LARGEST_SAMPLE = 100_000_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sample",
        type=int,
        default=doctor.SAMPLE,
        metavar="N",
        help=f"how many jobs of each kind to read (default: {doctor.SAMPLE})",
    )


def run(options: Namespace) -> Report:
    if not 1 <= options.sample <= _LARGEST_SAMPLE:
        raise CommandError(f"--sample is from 1 to {_LARGEST_SAMPLE}.", returncode=Exit.USAGE)
    context = doctor.Context(options.sample)
    findings = doctor.examine(context)
    errors = sum(finding.level == "error" for finding in findings)
    counts = {"errors": errors, "warnings": len(findings) - errors}
    read = {
        "tasks": len(context.tasks),
        "jobs_checked": context.checked,
        "jobs_stored": context.stored,
    }

    lines = []
    for finding in findings:
        lines.append(f"{finding.level.upper()} {finding.code}: {finding.subject}")
        for text in finding.problem, f"Fix: {finding.fix}":
            lines += [f"  {line}" for line in wrap(text, 96, break_long_words=False)]
        lines.append("")
    lines.append(
        f"Tasks: {len(context.tasks):,}. "
        f"Stored jobs checked: {context.checked:,} of {context.stored:,}. "
        f"Errors: {errors:,}. Warnings: {counts['warnings']:,}."
    )
    data = {"findings": list(map(asdict, findings)), **counts, **read}
    return Report(data, lines, Exit.REFUSED if errors else Exit.OK, "The doctor found errors.")
