"""List replays, show or follow one, or pause, resume, cancel or approve it."""

import time
from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management import CommandError

from ...models import Replay, ReplayItem
from ...services import roles
from ...services.replay import controls, progress
from . import Exit, Report, _terminal

_LISTED = 50


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("verb", nargs="?", default="list", choices=["list", "show", *controls.CONTROLS])
    add("id", nargs="?", type=int, metavar="ID", help="a replay's id")
    add("--state", choices=Replay.State.values, help="list only those in this state")
    add("--wait", action="store_true", help="follow it until it ends or needs a person")
    add("--as", dest="username", help="who decides, for the permission and the audit log")
    add("--reason", default="", help="why, for the audit log; resume and approve need one")


def run(options: Namespace) -> Report:
    if (options.verb == "list") != (options.id is None):
        problem = "list takes no id." if options.verb == "list" else "Give the replay's id."
        raise CommandError(problem, returncode=Exit.USAGE)
    if options.verb == "list":
        return _list(options.state)
    if options.verb in controls.CONTROLS:
        if not options.username:
            raise CommandError(f"{options.verb} needs --as USERNAME.", returncode=Exit.USAGE)
        user = roles.find_user(options.username)
        controls.apply(options.id, options.verb, user=user, reason=options.reason)
    if options.wait:
        _wait(options.id)
    return _show(progress.find(options.id), must_succeed=options.wait)


def _list(state: str | None) -> Report:
    found = progress.replays().filter(**{"state": state} if state else {}).order_by("-pk")
    latest = list(found[: _LISTED + 1])
    rows = [_data(replay) for replay in latest[:_LISTED]]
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
    if more := len(latest) > _LISTED:
        lines.append(f"These are the newest {_LISTED}. --state narrows the list.")
    return Report({"replays": rows, "more": more}, lines if rows else ["There are no replays."])


def _wait(replay_id: int) -> None:
    progress.find(replay_id)
    with _terminal.progress(None, sum(progress.outcomes(replay_id).values()), "Replaying") as bar:
        while progress.find(replay_id).state == Replay.State.RUNNING:
            bar.update(progress.ended(progress.outcomes(replay_id)) - bar.n)
            time.sleep(1)


def _show(replay: Replay, must_succeed: bool) -> Report:
    data, (_, label) = _data(replay), progress.phase(replay)
    counts, total = data["outcomes"], data["total"]
    lines = [
        f"Replay {replay.pk}: {label.lower()}, {progress.ended(counts):,} of {total:,} ended.",
        f"Confirmed by {replay.actor}, to start {_terminal.cell(replay.start_at)}: {replay.reason}",
    ]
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
    if must_succeed and (rest := total - counts["succeeded"]):
        return Report(data, lines, Exit.LEFT_OUT, f"{rest:,} of {total:,} have not succeeded.")
    return Report(data, lines)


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
