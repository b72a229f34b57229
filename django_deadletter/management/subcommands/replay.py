"""Preview a replay of dead letters, and with --yes confirm it."""

from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management import CommandError

from ...errors import Category
from ...models import DeadLetter
from ...replay import roles, service
from ...replay.plans import Plan
from ...replay.verdicts import Letters, Verdict
from ...store import replays
from . import Exit, Report

_EXAMPLES = 10


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("ids", nargs="*", type=letter_id, metavar="ID", help="dead letter ids")
    add("--task", action="append", help="the open dead letters of this task; may be repeated")
    add(
        "--category",
        action="append",
        choices=Category.values,
        metavar="CATEGORY",
        help="the open dead letters in this category; may be repeated",
    )
    add("--all", action="store_true", help="every open dead letter")
    add("--yes", action="store_true", help="replay; without it, only preview")
    add("--as", dest="username", help="who decides, for the permission and the audit log")
    add("--reason", default="", help="why, for the audit log")
    add("--now", action="store_true", help="skip the delay before a bulk replay")
    add("--force", action="store_true", help="include errors that are not retryable")
    add("--dry-run", action="store_true", help="write nothing, even with --yes")


def letter_id(text: str) -> int:
    if not 0 < int(text) < 2**63:
        raise ValueError(text)
    return int(text)


def run(options: Namespace) -> Report:
    confirmed = options.yes and not options.dry_run
    if confirmed and not (options.username and options.reason):
        raise CommandError("--yes needs --as USERNAME and --reason TEXT.", returncode=Exit.USAGE)
    plan = service.preview_replay(_chosen(options))
    if unknown := set(options.ids) - {verdict.letter for verdict in plan.verdicts}:
        raise CommandError(f"There is no dead letter {', '.join(map(str, sorted(unknown)))}.")
    if confirmed:
        return _confirm(plan, options)

    lines = _describe(plan, options.force)
    if options.dry_run:
        lines.append("This was a dry run. Nothing was written.")
    elif plan.offered:
        lines.append("This was a preview. To replay, add --yes --as USERNAME --reason TEXT.")
    return Report(_data(plan), lines)


def _chosen(options: Namespace) -> Letters:
    if options.ids and not (options.task or options.category or options.all):
        return replays.letters(set(options.ids))
    if options.ids or not (options.task or options.category or options.all):
        problem = "Give either dead letter ids, or --task, --category or --all."
        raise CommandError(problem, returncode=Exit.USAGE)
    letters = DeadLetter.objects.filter(state=DeadLetter.State.OPEN)
    if options.task:
        letters = letters.filter(task__in=options.task)
    return letters.filter(category__in=options.category) if options.category else letters


def _confirm(previewed: Plan, options: Namespace) -> Report:
    receipt = service.replay(
        previewed.selection,
        user=roles.find_user(options.username),
        reason=options.reason,
        force=options.force,
        now=options.now,
    )
    plan = Plan(receipt.done + receipt.left_out + previewed.blocked)
    data, lines = _data(plan), _describe(plan, options.force)
    done, matched = len(receipt.done), len(previewed.verdicts)
    if made := receipt.replay:
        data |= {"replayed": done, "replay": made.pk, "start_at": made.start_at}
        start = f"in {receipt.delay:g} seconds" if receipt.delay else "now"
        lines.append(f"Replay {made.pk} of {_letters(done)} starts {start}.")
    # A filter is expected to match some that cannot run. An id was asked for by name.
    if done < matched and (options.ids or not done):
        return Report(data, lines, Exit.LEFT_OUT, f"{_letters(matched - done)} not replayed.")
    return Report(data, lines)


def _data(plan: Plan) -> dict[str, Any]:
    return {
        "matched": len(plan.verdicts),
        "ready": len(plan.ready),
        "needs_choice": len(plan.needs_choice),
        "blocked": len(plan.blocked),
        "replayed": 0,
        "replay": None,
        "start_at": None,
        "tasks": [{"task": t.name, "count": t.count, "risk": t.risk} for t in plan.tasks],
        "dead_letters": [
            {
                "id": verdict.letter,
                "job": verdict.job,
                "task": verdict.task,
                "verdict": verdict.kind,
                "cause": verdict.cause,
                "other_job": verdict.other_job,
                "by": verdict.event and verdict.event.actor,
            }
            for verdict in plan.verdicts
        ],
    }


def _describe(plan: Plan, forced: bool) -> list[str]:
    lines = [
        f"{_letters(len(plan.verdicts))}: {len(plan.ready):,} ready, "
        f"{len(plan.needs_choice):,} in need of a choice, {len(plan.blocked):,} blocked."
    ]
    lines += (f"  {task.count:>7,}  {task.name} ({task.risk})" for task in plan.tasks)
    for cause, group in plan.by_cause.items():
        choice = "Included by --force" if forced else "Needs --force"
        lines.append(f"{'Blocked' if group[0].is_blocked else choice}. {cause.label}:")
        lines += map(_example, group[:_EXAMPLES])
        if len(group) > _EXAMPLES:
            lines.append(f"  and {len(group) - _EXAMPLES:,} more; --json lists them all")
    return lines


def _example(verdict: Verdict) -> str:
    detail = f" ({verdict.detail})" if verdict.detail else ""
    return f"  dead letter {verdict.letter}, {verdict.task}{detail}"


def _letters(count: int) -> str:
    return f"{count:,} dead letter{'' if count == 1 else 's'}"
