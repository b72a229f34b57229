"""Show one dead letter: what happened, and what to do next."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from django.core.management import CommandError

from ...core.text import as_json
from ...models import Attempt, Job
from ...monitoring.inspection import export, next_steps, timeline
from ...policy.definitions import find_definition
from ...services import redacted
from ...services.replay import starting
from ...store import effects
from ...store.dead_letters import replays
from . import Report, _choosing, _listing
from ._choosing import number
from ._terminal import cell, table, timeline_entry

_ERROR = ("number", "finished_at", "category", "error_type", "message", "causes", "traceback")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", type=number, metavar="ID", help="a dead letter's id")
    _listing.add_viewer(parser)


def run(options: Namespace) -> Report:
    if (letter := _listing.viewable(options).filter(pk=options.id).first()) is None:
        raise CommandError(f"There is no dead letter {options.id}.")
    job = Job.objects.get(pk=letter.job_id)
    (summary,) = export.summaries([letter.pk])
    user = _choosing.user(options)
    (verdict,) = starting.preview(replays.letters([letter.pk])).verdicts
    values = redacted.values_of(job, redacted.SHOWN)
    recorded = effects.of_job(job, find_definition(job.task).names)
    errors = Attempt.objects.filter(job=job).values(*_ERROR)
    entries = timeline.of(job, user)
    data = {
        **summary,
        "origin": job.origin,
        "verdict": verdict.kind,
        "cause": verdict.cause,
        "next_steps": next_steps.for_letter(letter, verdict),
        **values,
        "differences": [each._asdict() for each in next_steps.differences(letter)],
        "effects": redacted.effects_of(job, recorded, 1000),
        "first_error": errors.first(),
        "last_error": errors.last(),
        "timeline": list(map(asdict, entries)),
    }
    sections = {
        "What to do next": data["next_steps"],
        "Arguments that differ": [
            f"{each['name']}: {each['earlier']} then, {each['own']} now"
            for each in data["differences"]
        ],
        "Details": _facts(summary | {"origin": job.origin}),
        **{_title(name): as_json(v, indent=2).split("\n") for name, v in values.items()},
        "Effects": _effects(data["effects"]),
        "Last error": _error(data["last_error"]),
        "First error": _error(data["first_error"] != data["last_error"] and data["first_error"]),
        "Timeline": [line for entry in entries for line in timeline_entry(entry)],
    }
    lines = [
        f"Dead letter {letter.pk} ({letter.state}): {letter.task}",
        f"{letter.get_category_display()}: {letter.reason}",
    ]
    for title, body in sections.items():
        lines += ["", title, *(f"  {line}" for line in body)] if body else []
    return Report(data, lines)


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _facts(summary: dict[str, Any]) -> list[str]:
    facts = summary | {"job": str(summary["job"]), "tags": ", ".join(summary["tags"])}
    told = ("id", "state", "task", "category", "reason", "message", "created_at")
    return [f"{_title(k):<17}{cell(v)}" for k, v in facts.items() if v and k not in told]


def _effects(rows: list[dict[str, Any]]) -> list[str]:
    cells = [(row["name"], row["state"], row["key"], row["started_at"]) for row in rows]
    return table(["effect", "state", "provider key", "started"], cells) if rows else []


def _error(error: Any) -> list[str]:
    return error["traceback"].splitlines() if error else []
