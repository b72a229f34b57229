"""List the effects in doubt, and with --yes record or correct whether one of them happened."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import Any

from django.core.management import CommandError

from ...services.plans import Plan
from ...services.settle import corrections, effects_in_doubt
from ...services.settle.effects_in_doubt import EffectPlan
from . import Exit, Report, _choosing
from ._choosing import capped, counted

_HOW = "--effect NAME, and --happened or --did-not-happen"


def add_arguments(parser: ArgumentParser) -> None:
    _choosing.add_arguments(parser, "settle")
    parser.add_argument("--effect", type=str.strip, metavar="NAME", help="the effect to settle")
    answer = parser.add_mutually_exclusive_group().add_argument
    answer("--happened", action="store_const", const=True, help="a replay will skip it")
    answer(
        "--did-not-happen",
        dest="happened",
        action="store_const",
        const=False,
        help="a replay will run it",
    )
    parser.add_argument(
        "--result", default="", metavar="JSON", help="for one job: what it returned"
    )


def run(options: Namespace) -> Report:
    if options.yes:
        _choosing.require_who_and_why(options)
        if options.effect is None or options.happened is None:
            raise CommandError(f"--yes needs {_HOW}.", returncode=Exit.USAGE)
        # Only by its id, so that no filter can overturn an answer by accident.
        letter = corrections.letter_to_correct(_choosing.chosen(options), options.effect)
        if letter and options.ids:
            corrections.correct(letter, options.effect, **_answer(options))
            line = f"Corrected the effect of dead letter {letter.pk}. Nothing was replayed."
            return Report({"settled": 1, "left_out": []}, [line])
    previewed = effects_in_doubt.preview(_choosing.chosen(options), _choosing.user(options))
    found = [doubt for doubt in previewed if options.effect in (None, doubt.name)]
    if options.yes:
        return _confirm(found[0].plan if found else Plan([]), options)

    effects = [_data(doubt) for doubt in found]
    lines = [line for effect in effects for line in _describe(effect)] or ["Nothing is in doubt."]
    if any(doubt.plan.ready for doubt in found):
        lines.append(
            f"This was a preview. To settle, add --yes --as USERNAME --reason TEXT {_HOW}."
        )
    return Report({"effects": effects, "settled": 0}, lines)


def _answer(options: Namespace) -> dict[str, Any]:
    answer = {"happened": options.happened, "result": options.result}
    return answer | _choosing.who_and_why(options)


def _confirm(previewed: Plan, options: Namespace) -> Report:
    receipt = effects_in_doubt.settle(previewed.selection, options.effect, **_answer(options))
    done, left_out = len(receipt.done), Plan(receipt.left_out + previewed.blocked)
    data = {
        "settled": done,
        "left_out": [
            {"id": v.letter, "cause": v.cause, "other_job": v.other_job} for v in left_out.verdicts
        ],
    }
    lines = [f"Settled the effect of {counted(done)}. Nothing was replayed."]
    for cause, group in left_out.by_cause.items():
        lines += [
            f"Left out. {cause.label}:",
            *capped([f"  dead letter {v.letter}" for v in group]),
        ]
    # Settling nothing is never a success, because the effect's name may be mistyped.
    if not done or done < len(set(options.ids)):
        problem = f"{'Some' if done else 'All'} were left out, or do not have that effect in doubt."
        return Report(data, lines, Exit.LEFT_OUT, problem)
    return Report(data, lines)


def _data(doubt: EffectPlan) -> dict[str, Any]:
    return {
        "name": doubt.name,
        "ready": len(doubt.plan.ready),
        "blocked": len(doubt.plan.blocked),
        "tasks": Counter(verdict.task for verdict in doubt.plan.ready),
        "dead_letters": [
            {
                "id": letter.pk,
                "job": verdict.job,
                "task": verdict.task,
                "group": letter.fingerprint,
                "provider_key": effect.key,
                "started_at": effect.started_at,
                "error": letter.reason,
                "cause": verdict.cause,
                "other_job": verdict.other_job,
            }
            for verdict, letter, effect in effects_in_doubt.evidence(doubt.plan.verdicts)
        ],
    }


def _describe(effect: dict[str, Any]) -> list[str]:
    examples = [
        f"  dead letter {row['id']}, provider key {row['provider_key']}, "
        f"started {row['started_at']:%Y-%m-%d %H:%M:%S%z}, group {row['group']}: "
        + (f"blocked. {row['cause'].label}" if row["cause"] else row["error"])
        for row in effect["dead_letters"]
    ]
    return [
        f"{effect['name']}: {effect['ready']:,} can be settled, {effect['blocked']:,} blocked.",
        *(f"  {count:>7,}  {task}" for task, count in effect["tasks"].items()),
        *capped(examples),
    ]
