"""What `show` and `jobs show` both say about a job: its values, effects, errors and timeline."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any, Literal

from django.core.management import CommandError

from ...core.text import as_json
from ...models import Attempt, Job
from ...monitoring.inspection import timeline
from ...policy.definitions import find_definition
from ...services import redacted
from ...store import effects
from . import Report, _choosing, _filters
from ._terminal import cell, table, timeline_entry

# The lines under each title.
Sections = dict[str, list[str]]

_ERROR = ("number", "finished_at", "category", "error_type", "message", "causes", "traceback")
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
    return Report({"job": job.pk, "attempts": rows}, lines(sections)[1:] or ["No attempt failed."])


def of(job: Job, options: Namespace) -> tuple[dict[str, Any], Sections]:
    values = redacted.values_of(job, redacted.SHOWN)
    recorded = redacted.effects_of(job, effects.of_job(job, find_definition(job.task).names), 1000)
    errors = Attempt.objects.filter(job=job).values(*_ERROR)
    first, last = errors.first(), errors.last()
    entries = timeline.of(job, _choosing.user(options))
    data = {
        **values,
        "effects": recorded,
        "first_error": first,
        "last_error": last,
        "timeline": list(map(asdict, entries)),
    }
    sections = {
        **{_title(name): as_json(v, indent=2).split("\n") for name, v in values.items()},
        "Effects": _effects(recorded),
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


def _effects(rows: list[dict[str, Any]]) -> list[str]:
    cells = [(row["name"], row["state"], row["key"], row["started_at"]) for row in rows]
    return table(["effect", "state", "provider key", "started"], cells) if rows else []


def _error(error: Any) -> list[str]:
    # An attempt whose process died has a message and no traceback.
    return (error["traceback"] or error["message"]).splitlines() if error else []
