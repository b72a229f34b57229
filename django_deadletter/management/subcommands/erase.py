"""Preview erasing one finished job's arguments, result and errors, and with --yes do it."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ...services import erasure
from . import Report, _choosing, _controlling


def add_arguments(parser: ArgumentParser) -> None:
    _controlling.add_job(parser, "erase it for good")


def run(options: Namespace) -> Report:
    if options.yes:
        _choosing.require_who_and_why(options)
    plan = erasure.preview(_controlling.named_job(options).pk)
    lines = [
        f"Job {plan.job}, {plan.task}, {plan.state}.",
        "It loses its arguments, metadata, checkpoint, result and the labels of its keys, and:",
        f"  {plan.attempts:>5,}  errors",
        f"  {plan.effects:>5,}  results of effects",
        f"  {plan.tags:>5,}  tags",
        f"  {plan.edits:>5,}  diffs in the audit log",
    ]
    if plan.dismisses:
        lines.append(f"Its dead letter {plan.letter} is dismissed, and can never be reopened.")
    if options.yes:
        erasure.erase(plan.job, **_choosing.who_and_why(options))
        lines.append("Erased.")
    else:
        lines.append("This was a preview. To erase it, add --yes --as USERNAME --reason TEXT.")
    return Report({**asdict(plan), "erased": options.yes}, lines)
