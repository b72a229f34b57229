"""The options that say which dead letters or jobs a subcommand is about."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from datetime import datetime
from difflib import get_close_matches
from typing import Any

from django.core.management import CommandError
from django.db.models import Q, QuerySet

from ...core.text import storable
from ...errors import Category
from ...models import DeadLetter, FailureGroup, Job, Key, Tag
from ...models.base import M
from ...models.job import TERMINAL
from ...monitoring.inspection import search
from ...services import pausing
from ...services.exceptions import Refused
from ...services.verdicts import Letters
from ...store.sets import can_be_id, one_of
from . import Exit

# Each option that matches exact values, with its column.
_SHARED = {"task": "task", "queue": "queue", "source": "source"}
_OF_LETTERS = {
    **_SHARED,
    "category": "category",
    "group": "fingerprint",
    "error_type": "error_type",
    "error_reason": "reason",
    "environment": "environment",
    "owner": "owner",
}
_OF_JOBS = {**_SHARED, "worker": "worker", "parent": "parent"}
_UNFINISHED = [state for state in Job.State.values if state not in TERMINAL]


def number(text: str) -> int:
    """Parse an id or a count that the database can hold."""
    if not can_be_id(int(text)):
        raise ArgumentTypeError(f"expected a number from 1 to {2**63 - 1}")
    return int(text)


def trimmed(text: str) -> str:
    """Parse a value without the spaces or the line ending that came with a paste."""
    return storable(text.strip(), 2000)


def add_for_letters(parser: ArgumentParser, *other_reason_flags: str) -> None:
    _add_shared(parser, "dead letter", "died")
    states = [*DeadLetter.State.values, "all"]
    parser.add_argument(
        "--state", type=trimmed, choices=states, help="default: open, or any for ids and for groups"
    )
    _add_exact(parser, "--category", choices=Category.values, metavar="CATEGORY")
    _add_exact(parser, "--group", metavar="FINGERPRINT")
    _add_exact(parser, "--error-reason", *other_reason_flags)
    for flag in ("--error-type", "--environment", "--owner"):
        _add_exact(parser, flag)


def add_for_jobs(parser: ArgumentParser) -> None:
    _add_shared(parser, "job", "were enqueued")
    states = [*Job.State.values, "all"]
    about = "may be repeated; default: every state in which a job has not ended"
    parser.add_argument("--state", type=trimmed, choices=states, action="append", help=about)
    _add_exact(parser, "--worker")
    about = "those that this job enqueued; may be repeated"
    parser.add_argument("--parent", type=number, action="append", metavar="ID", help=about)


def is_narrowed(options: Namespace) -> bool:
    names = {*_OF_LETTERS, *_OF_JOBS, "tag", "since", "before", "search"}
    return any(getattr(options, name, None) for name in names)


def require_explicit(options: Namespace, noun: str) -> None:
    """Refuse a change whose scope is not stated, so that a missing value never widens it."""
    if options.search == "":
        raise CommandError("--search is empty.", returncode=Exit.USAGE)
    if bool(options.ids) == (is_narrowed(options) or options.all):
        problem = f"Give either {noun} ids, or filters such as --task and --since, or --all."
        raise CommandError(problem, returncode=Exit.USAGE)


def letters(options: Namespace, among: Letters, default_state: str = "open") -> Letters:
    """Return the dead letters that match. One that is named by its id may be in any state."""
    for name in options.group or ():
        if not FailureGroup.objects.filter(pk=name).exists():
            known = FailureGroup.objects.filter(pk__startswith=name[:3])
            raise _unknown("failure group", name, known.values_list("pk", flat=True))
    found = _named(options, among, "dead letter")
    found = found.filter(_matches(options, _OF_LETTERS, "job_id", "died_at"))
    if (state := options.state or ("all" if options.ids else default_state)) != "all":
        found = found.filter(state=state)
    if not options.search:
        return found
    wanted = search.Search(options.search)
    found = wanted.letters(found)
    if wanted.skipped_arguments:
        raise CommandError("Too many dead letters may have --search as an argument. Add a filter.")
    return found


def jobs(options: Namespace, among: QuerySet[Job]) -> QuerySet[Job]:
    """Return the jobs that match. One that is named by its id may be in any state."""
    found = _named(options, among, "job").filter(_matches(options, _OF_JOBS, "pk", "enqueued_at"))
    states = options.state or (["all"] if options.ids else _UNFINISHED)
    if "all" not in states:
        # One condition for each state, because each state has a small index of its own.
        found = found.filter(Q(*(("state", state) for state in states), _connector=Q.OR))
    if not options.search:
        return found
    if len(ids := search.Search(options.search).jobs(found, search.LISTED)) > search.LISTED:
        raise CommandError(f"More than {search.LISTED:,} jobs match --search. Add a word.")
    return found.filter(one_of("pk", ids))


def _add_shared(parser: ArgumentParser, noun: str, happened: str) -> None:
    add = parser.add_argument
    add("ids", nargs="*", type=number, metavar="ID", help=f"{noun} ids")
    add("--all", action="store_true", help=f"every {noun} in the state that --state names")
    for flag in ("--task", "--queue", "--source", "--tag"):
        _add_exact(parser, flag)
    add("--since", type=_time, metavar="TIME", help=f"those that {happened} at this time or later")
    add("--before", type=_time, metavar="TIME", help=f"those that {happened} before this time")
    add("--search", type=trimmed, metavar="TEXT", help="an id, or words of a key, reason or tag")


def _add_exact(parser: ArgumentParser, *flags: str, **more: Any) -> None:
    about = f"those with exactly this {flags[0][2:].replace('-', ' ')}; may be repeated"
    parser.add_argument(*flags, type=trimmed, action="append", help=about, **more)


def _named(options: Namespace, among: QuerySet[M], noun: str) -> QuerySet[M]:
    if not options.ids:
        return among
    found = among.filter(one_of("pk", set(options.ids)))
    if unknown := set(options.ids) - set(found.values_list("pk", flat=True)):
        raise CommandError(f"There is no {noun} {', '.join(map(str, sorted(unknown)))}.")
    return found


def _matches(options: Namespace, columns: dict[str, str], job: str, time: str) -> Q:
    for column, kind in (("task", Key.Kind.TASK_PAUSE), ("queue", Key.Kind.QUEUE_PAUSE)):
        for name in getattr(options, column) or ():
            _require_known(column, kind, name)
    given = {f"{column}__in": getattr(options, name) for name, column in columns.items()}
    given |= {f"{time}__gte": options.since, f"{time}__lt": options.before}
    if given.get("error_type__in"):
        given["error_type__in"] = [n for name in options.error_type for n in _error_types(name)]
    if options.tag:
        given[f"{job}__in"] = Tag.objects.filter(name__in=options.tag).values("job_id")
    return Q(**{lookup: value for lookup, value in given.items() if value is not None})


def _error_types(name: str) -> list[str]:
    """Return the stored error types that a name means. The list shows them without a module."""
    stored = DeadLetter.objects.order_by().values_list("error_type", flat=True).distinct()
    if "." in name or stored.filter(error_type=name).exists():
        return [name]
    return list(stored.filter(error_type__endswith=f".{name}"))


def _require_known(column: str, kind: Key.Kind, name: str) -> None:
    """Refuse a task's or a queue's name that neither the code nor any stored job has."""
    # The dead letters are asked first, because that imports none of the project's code.
    if DeadLetter.objects.filter(**{column: name}).exists():
        return
    try:
        pausing.find(kind, name)
    except Refused:
        stored = Job.objects.order_by().values_list(column, flat=True).distinct()
        raise _unknown(column, name, sorted({*pausing.known(kind), *stored})) from None


def _unknown(noun: str, name: str, known: Iterable[str]) -> CommandError:
    # A function's name alone is too unlike the dotted name, so it is compared with the last parts.
    known = list(known)
    by_last_part = {whole.rpartition(".")[2]: whole for whole in known}
    close = get_close_matches(name, [*known, *by_last_part], n=1)
    hint = f" (did you mean {by_last_part.get(close[0], close[0])!r}?)" if close else ""
    return CommandError(f"Unknown {noun} {name!r}{hint}.")


def _time(text: str) -> datetime:
    try:
        return search.read_time(text.strip())
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
