"""Preview closing dead letters without running them, and with --yes confirm it."""

from argparse import ArgumentParser, Namespace
from collections import Counter

from ...services import dismissing
from ...services.plans import Plan
from . import Exit, Report, _choosing
from ._choosing import capped, counted


def add_arguments(parser: ArgumentParser) -> None:
    _choosing.add_arguments(parser, "close them")
    parser.add_argument(
        "--resolved", action="store_true", help="mark them as resolved by hand, not as dismissed"
    )


def run(options: Namespace) -> Report:
    if options.yes:
        _choosing.require_who_and_why(options)
    plan = dismissing.preview(_choosing.chosen(options), _choosing.user(options))
    matched, state = len(plan.verdicts), "resolved" if options.resolved else "dismissed"
    consequences = dismissing.consequences(plan)
    if options.yes:
        close = dismissing.resolve if options.resolved else dismissing.dismiss
        receipt = close(plan.selection, **_choosing.who_and_why(options))
        plan = Plan(receipt.done + receipt.left_out + plan.blocked)
    done = len(plan.ready) if options.yes else 0

    tasks = Counter(verdict.task for verdict in plan.ready).most_common()
    lines = [f"{counted(matched)}: {len(plan.ready):,} ready, {len(plan.blocked):,} blocked."]
    lines += capped([f"  {count:>7,}  {task}" for task, count in tasks], limit=50)
    for cause, group in plan.by_cause.items():
        lines.append(f"Blocked. {cause.label}:")
        lines += capped([f"  dead letter {v.letter}, {v.task} {v.detail}".rstrip() for v in group])
    lines += consequences
    if done:
        lines.append(f"{state.capitalize()} {counted(done)}.")
    elif plan.ready:
        lines.append("This was a preview. To close them, add --yes --as USERNAME --reason TEXT.")
    data = {
        "matched": matched,
        "ready": len(plan.ready),
        "blocked": len(plan.blocked),
        state: done,
        "dead_letters": [
            {"id": v.letter, "job": v.job, "task": v.task, "verdict": v.kind, "cause": v.cause}
            for v in plan.verdicts
        ],
    }
    # A filter may match some that someone else has just dealt with. An id was asked for by name.
    if options.yes and done < matched and (options.ids or not done):
        return Report(data, lines, Exit.LEFT_OUT, f"{counted(matched - done)} not {state}.")
    return Report(data, lines)
