"""The options by which a subcommand is told which dead letters, who decides and why."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime
from typing import Any

from django.core.management import CommandError
from django.db.models import Q

from ...core.text import storable
from ...errors import Category
from ...models import DeadLetter, Tag
from ...services import roles
from ...services.verdicts import Letters
from ...store.dead_letters import replays
from ...store.sets import can_be_id
from . import Exit

# Dead letters printed for each cause.
EXAMPLES = 10


def add_filters(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", action="append", help="those of this task; may be repeated")
    add(
        "--category",
        action="append",
        choices=Category.values,
        metavar="CATEGORY",
        help="those in this category; may be repeated",
    )
    add(
        "--group",
        action="append",
        metavar="FINGERPRINT",
        help="those in this failure group; may be repeated",
    )
    add("--tag", action="append", help="those whose job has this tag; may be repeated")


def add_arguments(parser: ArgumentParser, verb: str) -> None:
    add = parser.add_argument
    add("ids", nargs="*", type=number, metavar="ID", help="dead letter ids")
    add_filters(parser)
    add("--all", action="store_true", help="every open dead letter")
    add_decision(parser, verb)


def add_decision(parser: ArgumentParser, verb: str) -> None:
    add = parser.add_argument
    add("--yes", action="store_true", help=f"{verb}; without it, only preview")
    add("--as", dest="username", help="who decides, for the permission and the audit log")
    add("--reason", default="", help="why, for the audit log")


def number(text: str) -> int:
    """Parse an id or a count that the database can hold."""
    if not can_be_id(int(text)):
        raise ArgumentTypeError(f"expected a number from 1 to {2**63 - 1}")
    return int(text)


def iso_time(text: str) -> datetime:
    return datetime.fromisoformat(text)


def require_who_and_why(options: Namespace) -> None:
    if not (options.username and options.reason):
        raise CommandError("--yes needs --as USERNAME and --reason TEXT.", returncode=Exit.USAGE)


def who_and_why(options: Namespace) -> dict[str, Any]:
    """Return the `user` and the `reason` that a service takes, from `--as` and `--reason`."""
    require_who_and_why(options)
    return {"user": roles.find_user(options.username), "reason": options.reason}


def user(options: Namespace) -> roles.User | None:
    """Return the user that `--as` names, if it was given. A preview needs none."""
    return roles.find_user(options.username) if options.username else None


def filters(options: Namespace) -> Q:
    given = {"task": options.task, "category": options.category, "fingerprint": options.group}
    found = Q(**{f"{column}__in": texts(values) for column, values in given.items() if values})
    if options.tag:
        found &= Q(job_id__in=Tag.objects.filter(name__in=texts(options.tag)).values("job_id"))
    return found


def texts(values: list[str]) -> list[str]:
    return [storable(value, 2000) for value in values]


def chosen(options: Namespace) -> Letters:
    if bool(options.ids) == bool(filters(options) or options.all):
        problem = "Give either dead letter ids, or --task, --category, --group, --tag or --all."
        raise CommandError(problem, returncode=Exit.USAGE)
    if not options.ids:
        return DeadLetter.objects.filter(filters(options), state=DeadLetter.State.OPEN)
    letters = replays.letters(set(options.ids))
    if unknown := set(options.ids) - set(letters.values_list("pk", flat=True)):
        raise CommandError(f"There is no dead letter {', '.join(map(str, sorted(unknown)))}.")
    return letters


def counted(count: int) -> str:
    return f"{count:,} dead letter{'' if count == 1 else 's'}"


def capped(lines: list[str], limit: int = EXAMPLES) -> list[str]:
    more = len(lines) - limit
    return lines if more <= 0 else [*lines[:limit], f"  and {more:,} more; --json lists them all"]
