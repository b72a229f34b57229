"""List replays, show or follow one, or pause, resume, cancel or approve it."""

import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from django.core.management import CommandError
from django.db.models import QuerySet

from ...core.text import as_json
from ...models import Replay, ReplayItem
from ...monitoring.inspection import approval, next_steps
from ...services import roles
from ...services.bulk import decisions
from ...services.replay import controls, progress
from ...store.dead_letters import replays
from . import Exit, Report, _choosing, _terminal
from ._choosing import counted
from ._filters import number

_LISTED = 50


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("verb", nargs="?", default="list", choices=["list", "show", *controls.CONTROLS])
    add("id", nargs="?", type=int, metavar="ID", help="a replay's id")
    add("--state", choices=Replay.State.values, help="list only those in this state")
    add(
        "--limit",
        type=number,
        default=_LISTED,
        help=f"at most this many replays, or dead letters to approve (default: {_LISTED})",
    )
    add("--retry-failed", action="store_true", help="resume with those that died in it, too")
    add("--wait", action="store_true", help="follow it until it ends or needs a person")
    add(
        "--as",
        dest="username",
        type=str.strip,
        help="who decides or looks, for the permission and the audit log",
    )
    add("--reason", default="", help="why, for the audit log; resume and approve need one")


def run(options: Namespace) -> Report:
    if (options.verb == "list") != (options.id is None):
        problem = "list takes no id." if options.verb == "list" else "Give the replay's id."
        raise CommandError(problem, returncode=Exit.USAGE)
    if options.retry_failed and options.verb != "resume":
        raise CommandError("--retry-failed goes with resume.", returncode=Exit.USAGE)
    if options.verb in controls.CONTROLS and not options.username:
        raise CommandError(f"{options.verb} needs --as USERNAME.", returncode=Exit.USAGE)
    needed = "" if options.verb in controls.CONTROLS else "view_replay"
    among = _choosing.visible(options, replays.with_progress(), needed)
    if options.verb == "list":
        return _list(among, options.state, options.limit)
    replay = progress.find(options.id, among)
    if options.verb in controls.CONTROLS:
        user = roles.find_user(options.username)
        retry = None
        if options.retry_failed:
            retry = controls.failed(replay, user).selection
        controls.apply(options.id, options.verb, user=user, reason=options.reason, retry=retry)
    if options.wait:
        _wait(options.id)
    return _show(progress.find(options.id), options)


def _list(among: QuerySet[Replay], state: str | None, limit: int) -> Report:
    found = among.filter(**{"state": state} if state else {}).order_by("-pk")
    latest = list(found[: min(limit + 1, 2**63 - 1)])
    rows = [_data(replay) for replay in latest[:limit]]
    lines = _terminal.table(
        ["id", "state", "succeeded", "of", "confirmed", "by", "reason"],
        (
            [
                str(row["id"]),
                progress.phase(replay)[0],
                row["outcomes"]["succeeded"],
                *(row[name] for name in ("total", "created_at", "by", "reason")),
            ]
            for replay, row in zip(latest, rows, strict=False)
        ),
    )
    if more := len(latest) > limit:
        lines.append(
            f"These are the newest {limit:,}. --state narrows the list, and --limit shows more."
        )
    return Report({"replays": rows, "more": more}, lines if rows else ["There are no replays."])


def _wait(replay_id: int) -> None:
    with _terminal.progress(None, sum(progress.outcomes(replay_id).values()), "Replaying") as bar:
        while progress.find(replay_id).state in (Replay.State.PREPARING, Replay.State.RUNNING):
            bar.update(progress.ended(progress.outcomes(replay_id)) - bar.n)
            time.sleep(1)


def _show(replay: Replay, options: Namespace) -> Report:
    data, (_, label) = _data(replay), progress.phase(replay)
    counts, total = data["outcomes"], data["total"]
    lines = [
        f"Replay {replay.pk}: {label.lower()}, {progress.ended(counts):,} of {total:,} ended.",
        f"Confirmed by {replay.actor}, to start {_terminal.cell(replay.start_at)}: {replay.reason}",
    ]
    lines += (f"{event.summary}." for event in decisions.of_replay(replay.pk))
    if held := next_steps.for_replay(replay):
        lines.append(held)
    if replay.approver:
        lines.append(f"Approved by {replay.approver}.")
    if replay.state == Replay.State.HALTED:
        lines.append(progress.why_halted(replay))
    lines += (f"  {counts[s.value]:>7,}  {s.label}" for s in ReplayItem.State if counts[s.value])
    tasks = controls.remaining(replay).tasks
    data["tasks"] = [{"task": t.name, "count": t.count, "risk": t.risk} for t in tasks]
    if tasks:
        lines.append("Yet to run:")
        lines += (f"  {task.count:>7,}  {task.name} ({task.risk})" for task in tasks)
    data["open_again"] = progress.open_again(replay)
    data["can_retry"] = len(controls.failed(replay).verdicts)
    if data["open_again"]:
        lines.append(f"Open again, and no longer part of it: {counted(data['open_again'])}.")
    if data["can_retry"]:
        lines.append(f"resume --retry-failed takes back {data['can_retry']:,} that died in it.")
    if replay.state == Replay.State.AWAITING_APPROVAL:
        cases = _cases(replay, options)
        data["dead_letters"] = list(map(asdict, cases))
        lines += ["To approve, with those that a person has changed first:"]
        lines += (f"  {line}" for case in cases for line in _describe(case))
        if total > len(cases):
            lines.append(f"These are {len(cases):,} of {total:,}; --limit shows more.")
    if options.wait and (rest := total - counts["succeeded"]):
        return Report(data, lines, Exit.LEFT_OUT, f"{rest:,} of {total:,} have not succeeded.")
    return Report(data, lines)


def _cases(replay: Replay, options: Namespace) -> list[approval.Case]:
    ids = list(approval.letter_ids(replay)[: options.limit])
    if user := _choosing.user(options):
        roles.require(user, roles.VIEW, ids)
    return approval.cases(ids, user)


def _describe(case: approval.Case) -> list[str]:
    edits = (line for entry in case.edits for line in _terminal.timeline_entry(entry))
    return [
        f"Dead letter {case.id}, {case.task}: {case.reason}",
        *(f"  {line}" for line in (*as_json(case.arguments, indent=2).split("\n"), *edits)),
    ]


def _data(replay: Replay) -> dict[str, Any]:
    counts = progress.outcomes(replay.pk)
    times = ("state_changed_at", "created_at", "start_at", "finished_at")
    return {
        "id": replay.pk,
        "state": replay.state,
        "by": replay.actor,
        "reason": replay.reason,
        "approved_by": replay.approver or None,
        **{name: getattr(replay, name) for name in times},
        "total": sum(counts.values()),
        "outcomes": counts,
    }
