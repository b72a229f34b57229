"""The options by which `list` and `export` are told which dead letters to read."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime

from ...models import DeadLetter
from ...monitoring.inspection import search
from ...services import roles
from ...services.verdicts import Letters
from . import _choosing

_COLUMNS = ("error_type", "reason", "environment", "queue", "source", "owner")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--state", choices=[*DeadLetter.State.values, "all"], default="open", help="default: open")
    _choosing.add_filters(parser)
    for column in _COLUMNS:
        about = f"those with exactly this {column.replace('_', ' ')}; may be repeated"
        add(f"--{column.replace('_', '-')}", action="append", help=about)
    add("--since", type=_time, metavar="TIME", help="those that died at this time or later")
    add("--before", type=_time, metavar="TIME", help="those that died before this time")
    add("--search", default="", metavar="TEXT", help="an id, or words of a key, reason or tag")
    add_viewer(parser)


def add_viewer(parser: ArgumentParser) -> None:
    parser.add_argument("--as", dest="username", help="show only what this user may view")


def viewable(options: Namespace) -> Letters:
    if options.username is None:
        return DeadLetter.objects.all()
    roles.require(user := roles.find_user(options.username), roles.VIEW)
    return roles.within(user, roles.VIEW, DeadLetter.objects.all())


def matching(options: Namespace) -> Letters:
    given = {f"{c}__in": _choosing.texts(getattr(options, c) or []) for c in _COLUMNS} | {
        "state": None if options.state == "all" else options.state,
        "died_at__gte": options.since,
        "died_at__lt": options.before,
    }
    filters = {lookup: value for lookup, value in given.items() if value}
    letters = viewable(options).filter(_choosing.filters(options), **filters)
    if options.search.strip():
        letters = search.Search(options.search).letters(letters)
    return letters.order_by("-died_at", "-pk")


def _time(text: str) -> datetime:
    try:
        return search.read_time(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
