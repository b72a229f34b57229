"""List the effects that may have been renamed, and with --yes say whether one was."""

from argparse import ArgumentParser, Namespace

from django.core.management import CommandError

from ...services.settle import renames
from . import Exit, Report, _choosing
from ._choosing import capped, counted

_HOW = "--effect NAME, and --same-as OLD or --new"


def add_arguments(parser: ArgumentParser) -> None:
    _choosing.add_arguments(parser, "answer")
    parser.add_argument(
        "--effect", type=str.strip, metavar="NAME", help="the effect that the jobs stopped at"
    )
    answer = parser.add_mutually_exclusive_group().add_argument
    answer(
        "--same-as",
        type=str.strip,
        metavar="OLD",
        help="it is this earlier effect, so a replay skips it",
    )
    answer("--new", action="store_true", help="no effect was renamed, so a replay runs it")


def run(options: Namespace) -> Report:
    if options.yes:
        _choosing.require_who_and_why(options)
        if not (options.effect and (options.same_as or options.new)):
            raise CommandError(f"--yes needs {_HOW}.", returncode=Exit.USAGE)
    previewed = renames.preview(_choosing.chosen(options), _choosing.user(options))
    found = [question for question in previewed if options.effect in (None, question.new)]
    if options.yes:
        receipt = renames.answer(
            {pk: seen for question in found for pk, seen in question.plan.selection.items()},
            options.effect,
            same_as=options.same_as,
            **_choosing.who_and_why(options),
        )
        data = {"answered": (done := len(receipt.done))}
        lines = [f"Answered for {counted(done)}. Nothing was replayed."]
        if not done or done < len(set(options.ids)):
            return Report(data, lines, Exit.LEFT_OUT, "Not all of them are waiting at that effect.")
        return Report(data, lines)

    lines = [
        f"{counted(len(q.plan.verdicts))} stopped at {q.new}. "
        f"Gone from the code: {', '.join(q.gone)}."
        for q in found
    ]
    lines = capped(lines, limit=50) or ["No job is stopped at a changed effect."]
    if found:
        lines.append(
            f"This was a preview. To answer, add --yes --as USERNAME --reason TEXT {_HOW}."
        )
    effects = [
        {"name": q.new, "gone": q.gone, "dead_letters": [v.letter for v in q.plan.verdicts]}
        for q in found
    ]
    return Report({"effects": effects, "answered": 0}, lines)
