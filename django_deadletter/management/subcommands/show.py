"""Show one dead letter: what happened, and what to do next."""

from argparse import ArgumentParser, Namespace

from django.core.management import CommandError

from ...models import Job
from ...monitoring.inspection import export, next_steps
from ...services.replay import starting
from ...store.dead_letters import replays
from . import Report, _listing, _story
from ._filters import number

# What the heading and the errors already say.
_TOLD = ("id", "state", "task", "category", "reason", "message", "created_at")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", type=number, metavar="ID", help="a dead letter's id")
    _story.add_arguments(parser)
    _listing.add_viewer(parser)


def run(options: Namespace) -> Report:
    if (letter := _listing.viewable(options).filter(pk=options.id).first()) is None:
        raise CommandError(f"There is no dead letter {options.id}.")
    job = Job.objects.get(pk=letter.job_id)
    if options.attempt:
        return _story.attempts(job, options.attempt)
    (summary,) = export.summaries([letter.pk])
    summary["origin"] = job.origin
    (verdict,) = starting.preview(replays.letters([letter.pk])).verdicts
    story, told = _story.of(job, options)
    data = {
        **summary,
        "verdict": verdict.kind,
        "cause": verdict.cause,
        "gave_up": next_steps.why_it_gave_up(letter, job),
        "next_steps": next_steps.for_letter(letter, verdict),
        "differences": [each._asdict() for each in next_steps.differences(letter)],
        **story,
    }
    facts = summary | {"job": str(job.pk), "tags": ", ".join(summary["tags"])}
    sections = {
        "What to do next": data["next_steps"],
        "Arguments that differ": [
            f"{each['name']}: {each['earlier']} then, {each['own']} now"
            for each in data["differences"]
        ],
        "Details": _story.facts({k: v for k, v in facts.items() if k not in _TOLD}),
        **told,
    }
    heading = [
        f"Dead letter {letter.pk} ({letter.state}): {letter.task}",
        f"{letter.get_category_display()}: {letter.reason}",
        *([f"Why it gave up: {data['gave_up']}."] if data["gave_up"] else []),
    ]
    return Report(data, heading + _story.lines(sections))
