"""What `show` and `jobs show` both say about a job: its values, errors, log and relatives."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any, Literal

from django.core.management import CommandError

from ...core import log_lines
from ...core.text import as_json
from ...models import Attempt, Effect, Job
from ...monitoring.inspection import journal, lineage, timeline
from ...policy.definitions import find_definition
from ...services import redacted
from ...store import journals
from . import Report, _choosing, _filters
from ._terminal import cell, table, timeline_entry

# The lines under each title.
Sections = dict[str, list[str]]

_ERROR = (
    *("number", "finished_at", "category", "error_type"),
    *("message", "causes", "traceback", "log"),
)
_ATTEMPT = (*_ERROR, "reason", "outcome", "started_at", "worker", "code_version")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--attempt",
        type=attempt_number,
        metavar="N",
        help='show only this attempt and its error, or with "all" every attempt that failed',
    )


def attempt_number(text: str) -> int | Literal["all"]:
    return "all" if text.strip() == "all" else _filters.number(text)


def attempts(job: Job, wanted: int | Literal["all"]) -> Report:
    history = Attempt.objects.filter(job=job)
    chosen = history if wanted == "all" else history.filter(number=wanted)
    rows = list(chosen.values(*_ATTEMPT))
    if not rows and wanted != "all":
        raise CommandError(f"Job {job.pk} has no failed attempt {wanted}.")
    sections = {
        f"Attempt {row['number']} ({row['outcome']}), {cell(row['finished_at'])}": [
            f"{row['category']}: {row['reason']}",
            *_error(row),
        ]
        for row in rows
    }
    data = {"job": job.pk, "attempts": list(map(_with_log, rows))}
    return Report(data, lines(sections)[1:] or ["No attempt failed."])


def of(job: Job, options: Namespace) -> tuple[dict[str, Any], Sections]:
    values = redacted.values_of(job, redacted.SHOWN)
    errors = Attempt.objects.filter(job=job).values(*_ERROR)
    first, last = errors.first(), errors.last()
    user = _choosing.user(options)
    entries, family = timeline.of(job, user), lineage.of(job, user)
    stored = list(journals.of_job(job, find_definition(job.task).names))
    recorded = journal.rows(job, stored)
    journal.add_other_jobs(recorded, stored, user)
    data = {
        **values,
        "parent": None if family.is_parent_hidden else job.parent,
        "request": job.request,
        "request_id": job.request_id,
        "children": list(map(asdict, family.children)),
        "children_by_state": None if family.is_uncounted else family.children_by_state,
        "log": _log_data(job.log),
        "member_of": [{"gather": name, "job": parent.id} for name, parent in family.gathers],
        "effects": [row for row in recorded if row["kind"] == Effect.Kind.EFFECT],
        "journal": recorded,
        "first_error": _with_log(first),
        "last_error": _with_log(last),
        "timeline": list(map(asdict, entries)),
    }
    sections = {
        **{_title(name): as_json(v, indent=2).split("\n") for name, v in values.items()},
        "Enqueued by": facts(
            {
                "parent": family.parent or family.parent_note,
                "request": job.request,
                "request_id": job.request_id,
            }
        ),
        "Member of": [f"The gather {name!r} of {parent}" for name, parent in family.gathers],
        "Jobs that it enqueued": _children(job, family),
        "Journal": _journal(job, recorded),
        "Log": _log(job.log),
        "Last error": _error(last),
        "First error": _error(first != last and first),
        "Timeline": [line for entry in entries for line in timeline_entry(entry)],
    }
    if (failed := errors.count()) > 2:
        sections["Timeline"] += [
            f"{failed:,} attempts failed. --attempt N or --attempt all opens them."
        ]
    return data, sections


def facts(values: dict[str, Any]) -> list[str]:
    return [f"{_title(name):<17}{cell(value)}" for name, value in values.items() if value]


def lines(sections: Sections) -> list[str]:
    found: list[str] = []
    for title, body in sections.items():
        found += ["", title, *(f"  {line}" for line in body)] if body else []
    return found


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _journal(job: Job, rows: list[journal.Row]) -> list[str]:
    cells = [
        (row["kind"], row["name"], journal.status(job, row), row["started_at"], _details(row))
        for row in rows
    ]
    return table(["kind", "name", "state", "started", "details"], cells, widest=400) if rows else []


def _details(row: journal.Row) -> str:
    found = [f"provider key {row['key']}"] if row["key"] else []
    if row["event"] not in (None, row["name"]):
        found.append(f"event {row['event']}")
    if row["until"] and row["state"] == Effect.State.WAITING:
        found.append(f"until {cell(row['until'])}")
    if undo := row["undo_job"]:
        found.append(f"undo job {undo['id']} ({undo['state']})")
    if members := row["members"]:
        found += [text for _, _, text in journal.parts(members)] or ["no members"]
        found += ["of those that you may see"] if members["is_narrowed"] else []
        if members["dead_letters"]:
            found.append(f"dead letters {' '.join(map(str, members['dead_letters']))}")
    return ", ".join(found)


def _error(error: Any) -> list[str]:
    if not error:
        return []
    # An attempt whose process died has a message and no traceback.
    told = (error["traceback"] or error["message"]).splitlines()
    return [*told, *lines({"Log": _log(error["log"])})[1:]]


def _with_log(row: Any) -> Any:
    """Return an attempt's columns, with its log as plain data."""
    return row and {**row, "log": _log_data(row["log"])}


def _log_data(stored: str | None) -> list[dict[str, Any]]:
    names = ("number", "at", "level", "logger", "message")
    return [{name: getattr(line, name) for name in names} for line in log_lines.load(stored)]


def _log(stored: str | None) -> list[str]:
    log = log_lines.load(stored)
    found = [log[0].not_kept] if log and log[0].not_kept else []
    for line in log:
        first, *rest = line.message.splitlines() or [""]
        found.append(f"{cell(line.at)} {line.level} {line.logger}: {first}")
        # The indent keeps a message from passing for another line of the log.
        found += (f"  {text}" for text in rest)
    return found


def _children(job: Job, family: lineage.Lineage) -> list[str]:
    found = list(map(str, family.children))
    if family.has_more:
        counts = ", ".join(f"{count:,} {state}" for state, _, count in family.counts)
        found.append(family.too_many if family.is_uncounted else f"In all: {counts}.")
        found[-1] += f" `jobs list --parent {job.pk} --state all` lists them."
    return found
