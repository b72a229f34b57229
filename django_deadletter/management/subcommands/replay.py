"""Preview a replay of dead letters, and with --yes confirm it."""

from argparse import ArgumentParser, Namespace
from typing import Any

from ...models import Replay
from ...services.plans import EffectShare, Plan
from ...services.replay import dry_run, starting
from ...services.verdicts import Verdict
from . import Exit, Report, _choosing, _terminal
from ._choosing import capped, counted, iso_time


def add_arguments(parser: ArgumentParser) -> None:
    _choosing.add_arguments(parser, "replay")
    add = parser.add_argument
    start = parser.add_mutually_exclusive_group().add_argument
    start("--now", action="store_true", help="skip the delay before a bulk replay")
    start("--at", type=iso_time, metavar="TIME", help="start then, such as 2030-01-31T06:00")
    add("--force", action="store_true", help="include those that need a choice")
    add(
        "--dry-run",
        action="store_true",
        help="check that each could run; write nothing, even with --yes",
    )


def run(options: Namespace) -> Report:
    if options.dry_run:
        return _dry_run(options)
    if options.yes:
        _choosing.require_who_and_why(options)
    plan = starting.preview(_choosing.chosen(options), _choosing.user(options))
    if options.yes:
        return _confirm(plan, options)

    lines = _describe(plan, options.force)
    if plan.offered:
        lines.append("This was a preview. To replay, add --yes --as USERNAME --reason TEXT.")
    return Report(_data(plan), lines)


def _dry_run(options: Namespace) -> Report:
    found = dry_run.dry_run(
        _choosing.chosen(options),
        _choosing.user(options),
        lambda chosen: _terminal.progress(chosen, len(chosen), "Checking"),
    )
    data, lines = _data(found.plan), _describe(found.plan, options.force)
    data["problems"] = problems = len(found.problems)
    data["failures"] = [
        {"id": letter, "category": f.category, "reason": f.reason, "message": f.message}
        for letter, f in found.failures.items()
    ]
    if found.failures:
        lines.append("Would fail before the handler runs:")
        lines += (
            f"  dead letter {pk}, {f.reason}: {f.message}" for pk, f in found.failures.items()
        )
    lines.append("This was a dry run. Nothing was written.")
    if problems:
        return Report(data, lines, Exit.LEFT_OUT, f"{counted(problems)} could not run.")
    return Report(data, lines)


def _confirm(previewed: Plan, options: Namespace) -> Report:
    receipt = starting.replay(
        previewed.selection,
        **_choosing.who_and_why(options),
        force=options.force,
        now=options.now,
        at=options.at,
    )
    plan = Plan(receipt.done + receipt.left_out + previewed.blocked)
    data, lines = _data(plan), _describe(plan, options.force)
    done, matched = len(receipt.done), len(previewed.verdicts)
    if made := receipt.replay:
        data |= {"replayed": done, "replay": made.pk, "start_at": made.start_at}
        start = f"in {receipt.delay:g} seconds" if receipt.delay else "now"
        if options.at:
            start = f"at {_terminal.cell(made.start_at)}"
        if made.state == Replay.State.AWAITING_APPROVAL:
            start += ", or when a second person approves it if that is later"
        lines.append(f"Replay {made.pk} of {counted(done)} starts {start}.")
    # A filter is expected to match some that cannot run. An id was asked for by name.
    if done < matched and (options.ids or not done):
        return Report(data, lines, Exit.LEFT_OUT, f"{counted(matched - done)} not replayed.")
    return Report(data, lines)


def _data(plan: Plan) -> dict[str, Any]:
    return {
        "matched": len(plan.verdicts),
        "ready": len(plan.ready),
        "needs_choice": len(plan.needs_choice),
        "blocked": len(plan.blocked),
        "needs_approval": plan.needs_approval,
        "replayed": 0,
        "replay": None,
        "start_at": None,
        "tasks": [{"task": t.name, "count": t.count, "risk": t.risk} for t in plan.tasks],
        "effects": [
            {
                "task": e.task,
                "name": e.name,
                "kind": e.kind,
                "done": e.done,
                "will_run": e.not_performed,
                "in_doubt": e.started,
                "waits": e.waiting,
                "expired": e.expired,
            }
            for e in plan.effects
        ],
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
        f"{counted(len(plan.verdicts))}: {len(plan.ready):,} ready, "
        f"{len(plan.needs_choice):,} in need of a choice, {len(plan.blocked):,} blocked."
    ]
    lines += (f"  {task.count:>7,}  {task.name} ({task.risk})" for task in plan.tasks)
    if plan.needs_approval:
        lines.append("A second person has to approve: deadletter replays approve ID.")
    if plan.effects:
        lines += ["The journal:", *capped([_share(share) for share in plan.effects], limit=50)]
    for cause, group in plan.by_cause.items():
        choice = "Included by --force" if forced else "Needs --force"
        lines.append(f"{'Blocked' if group[0].is_blocked else choice}. {cause.label}:")
        lines += capped([_example(verdict) for verdict in group])
    return lines


def _share(share: EffectShare) -> str:
    counts = [f"{share.done:,} done and so skipped"]
    if share.kind in ("effect", "step", "gather"):
        counts.append(f"{share.not_performed:,} will run")
    if share.kind == "effect":
        counts.append(f"{share.started:,} in doubt")
    if share.kind in ("sleep", "event", "gather"):
        counts.append(f"{share.waiting:,} will wait unless it is over")
    if share.expired:
        counts.append(f"{share.expired:,} expired for good")
    name = share.name if share.kind == "effect" else f"{share.kind} {share.name}"
    return f"  {share.task}, {name}: {', '.join(counts)}"


def _example(verdict: Verdict) -> str:
    detail = f" ({verdict.detail})" if verdict.detail else ""
    return f"  dead letter {verdict.letter}, {verdict.task}{detail}"
