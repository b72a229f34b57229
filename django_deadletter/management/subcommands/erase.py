"""Preview erasing one finished job's arguments, result and errors, and with --yes do it."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ...replay import erasure, roles
from . import Report, _choosing


def job_id(text: str) -> int:
    return _choosing.letter_id(text)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("job", type=job_id, metavar="JOB", help="a job's id, not a dead letter's")
    add("--yes", action="store_true", help="erase it for good; without it, only preview")
    add("--as", dest="username", help="who decides, for the permission and the audit log")
    add("--reason", default="", help="why, for the audit log")


def run(options: Namespace) -> Report:
    if options.yes:
        _choosing.require_who_and_why(options)
    plan = erasure.preview(options.job)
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
        erasure.erase(plan.job, user=roles.find_user(options.username), reason=options.reason)
        lines.append("Erased.")
    else:
        lines.append("This was a preview. To erase it, add --yes --as USERNAME --reason TEXT.")
    return Report({**asdict(plan), "erased": options.yes}, lines)
