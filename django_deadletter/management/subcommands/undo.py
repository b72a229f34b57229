"""Preview undoing dead letters' effects and closing them, and with --yes confirm it."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import replace

from ...services.undo import undoing
from ...services.verdicts import Cause
from . import Exit, Report, _choosing
from ._choosing import capped, counted


def add_arguments(parser: ArgumentParser) -> None:
    _choosing.add_arguments(parser, "undo and close them")


def run(options: Namespace) -> Report:
    if options.yes:
        _choosing.require_who_and_why(options)
    found, done = undoing.preview(_choosing.chosen(options), _choosing.user(options)), 0
    if options.yes:
        receipt = undoing.undo(undoing.plan_of(found).selection, **_choosing.who_and_why(options))
        left_out, done = {v.letter: v for v in receipt.left_out}, len(receipt.done)
        found = [replace(u, verdict=left_out.get(u.verdict.letter, u.verdict)) for u in found]

    lines, matched = _describe(found), len(found)
    ready = undoing.plan_of(found).ready
    if done:
        lines.append(f"Closed {counted(done)}. The undo jobs are enqueued.")
    elif ready:
        lines.append("This was a preview. To undo, add --yes --as USERNAME --reason TEXT.")
    data = {
        "matched": matched,
        "ready": len(ready),
        "blocked": matched - len(ready),
        "undone": done,
        "dead_letters": [
            {
                "id": each.verdict.letter,
                "job": each.verdict.job,
                "task": each.verdict.task,
                "verdict": each.verdict.kind,
                "cause": each.verdict.cause,
                "why": each.why,
                "needs_approval": each.needs_approval,
                "effects": [{"name": effect.name, "undo": effect.undo} for effect in each.effects],
                "kept": [effect.name for effect in each.kept],
            }
            for each in found
        ],
    }
    # A filter may match some that have nothing to undo. An id was asked for by name.
    if options.yes and done < matched and (options.ids or not done):
        return Report(data, lines, Exit.LEFT_OUT, f"{counted(matched - done)} not undone.")
    return Report(data, lines)


def _describe(found: list[undoing.Undoing]) -> list[str]:
    ready = [each for each in found if not each.why]
    lines = [f"{counted(len(found))}: {len(ready):,} ready, {len(found) - len(ready):,} blocked."]
    shares: Counter[str] = Counter()
    for each in ready:
        task = each.verdict.task
        shares.update(f"{task}, {effect.name}: undone by {effect.undo}" for effect in each.effects)
        shares.update(f"{task}, {effect.name}: stays, with no undo task" for effect in each.kept)
    lines += capped([f"  {count:>7,}  {share}" for share, count in shares.items()], limit=50)
    if blocked := [f"  dead letter {u.verdict.letter}: {u.why}" for u in found if u.why]:
        lines += ["Blocked:", *capped(blocked)]
    is_asked = any(each.verdict.cause is Cause.AWAITS_APPROVAL for each in found)
    if is_asked or any(each.needs_approval for each in ready):
        lines.append(
            "It takes two people: one asks with --yes, and one who may approve repeats it."
        )
    return lines
