"""The options by which a subcommand is told which dead letters, who decides and why."""

from argparse import ArgumentParser, Namespace

from django.core.management import CommandError

from ...errors import Category
from ...models import DeadLetter
from ...replay.verdicts import Letters
from ...store import replays
from . import Exit

# Dead letters printed for each cause.
EXAMPLES = 10


def add_arguments(parser: ArgumentParser, verb: str) -> None:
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
    add(
        "--group",
        action="append",
        metavar="FINGERPRINT",
        help="the open dead letters in this failure group; may be repeated",
    )
    add("--all", action="store_true", help="every open dead letter")
    add("--yes", action="store_true", help=f"{verb}; without it, only preview")
    add("--as", dest="username", help="who decides, for the permission and the audit log")
    add("--reason", default="", help="why, for the audit log")


def letter_id(text: str) -> int:
    if not 0 < int(text) < 2**63:
        raise ValueError(text)
    return int(text)


def require_who_and_why(options: Namespace) -> None:
    if not (options.username and options.reason):
        raise CommandError("--yes needs --as USERNAME and --reason TEXT.", returncode=Exit.USAGE)


def chosen(options: Namespace) -> Letters:
    given = {"task": options.task, "category": options.category, "fingerprint": options.group}
    filters = {f"{column}__in": values for column, values in given.items() if values}
    if bool(options.ids) == bool(filters or options.all):
        problem = "Give either dead letter ids, or --task, --category, --group or --all."
        raise CommandError(problem, returncode=Exit.USAGE)
    if not options.ids:
        return DeadLetter.objects.filter(state=DeadLetter.State.OPEN, **filters)
    letters = replays.letters(set(options.ids))
    if unknown := set(options.ids) - set(letters.values_list("pk", flat=True)):
        raise CommandError(f"There is no dead letter {', '.join(map(str, sorted(unknown)))}.")
    return letters


def counted(count: int) -> str:
    return f"{count:,} dead letter{'' if count == 1 else 's'}"


def capped(lines: list[str], limit: int = EXAMPLES) -> list[str]:
    more = len(lines) - limit
    return lines if more <= 0 else [*lines[:limit], f"  and {more:,} more; --json lists them all"]
