"""The options by which a subcommand is told which dead letters, who decides and why."""

from argparse import ArgumentParser, Namespace
from datetime import datetime
from typing import Any

from django.core.management import CommandError
from django.db.models import QuerySet

from ...models import DeadLetter
from ...models.base import M
from ...services import roles, visibility
from ...services.verdicts import Letters
from . import Exit, _filters

# Dead letters printed for each cause.
EXAMPLES = 10


def add_arguments(parser: ArgumentParser, verb: str) -> None:
    _filters.add_for_letters(parser)
    add_decision(parser, verb)


def add_decision(parser: ArgumentParser, verb: str) -> None:
    add = parser.add_argument
    add("--yes", action="store_true", help=f"{verb}; without it, only preview")
    add(
        "--as",
        dest="username",
        type=str.strip,
        help="who decides, for the permission and the audit log",
    )
    add("--reason", default="", help="why, for the audit log")


def iso_time(text: str) -> datetime:
    return datetime.fromisoformat(text.strip())


def require_who_and_why(options: Namespace) -> None:
    if not (options.username and options.reason):
        raise CommandError("--yes needs --as USERNAME and --reason TEXT.", returncode=Exit.USAGE)


def who_and_why(options: Namespace) -> dict[str, Any]:
    """Return the `user` and the `reason` that a service takes, from `--as` and `--reason`."""
    require_who_and_why(options)
    return {"user": roles.find_user(options.username), "reason": options.reason}


def user(options: Namespace) -> roles.User | None:
    """Return the user that `--as` names, if it was given. A preview needs none."""
    return roles.find_user(options.username) if options.username is not None else None


def visible(options: Namespace, rows: QuerySet[M], permission: str = "") -> QuerySet[M]:
    """Return the rows that the user of `--as` may see, who needs `permission` if one is given."""
    if (viewer := user(options)) and permission:
        roles.require(viewer, permission)
    return visibility.visible(viewer, rows)


def chosen(options: Namespace) -> Letters:
    _filters.require_explicit(options, "dead letter")
    return _filters.letters(options, visible(options, DeadLetter.objects.all()))


def counted(count: int, noun: str = "dead letter") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capped(lines: list[str], limit: int = EXAMPLES) -> list[str]:
    more = len(lines) - limit
    return lines if more <= 0 else [*lines[:limit], f"  and {more:,} more; --json lists them all"]
