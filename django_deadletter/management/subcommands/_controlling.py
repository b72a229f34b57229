"""What `pause`, `resume`, `cancel`, `run-now` and `erase` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from django.core.management import CommandError

from ...models import Job, Key
from ...models.key import PAUSES
from ...monitoring.inspection import next_steps
from ...monitoring.waits import Hold
from ...services import pausing
from . import Report, _choosing, _filters


def add_job(parser: ArgumentParser, verb: str) -> None:
    parser.add_argument(
        "id", type=_filters.number, metavar="JOB", help="a job's id, not a dead letter's"
    )
    _choosing.add_decision(parser, verb)


def add_members(parser: ArgumentParser) -> None:
    about = "also cancel the members of its gathers, unless another parent waits for them"
    parser.add_argument("--members", action="store_true", help=about)


def about_members(count: int, options: Namespace) -> list[str]:
    """Return what becomes of so many members that have not ended, in a line or none."""
    fate = "They run on, unless they are cancelled too, as --members does."
    if options.members:
        fate = "They were cancelled too." if options.yes else "They would be cancelled too."
    return [f"Gathered members that had not ended: {count:,}. {fate}"] if count else []


def add_target(parser: ArgumentParser, verb: str, required: bool) -> Any:
    one = parser.add_mutually_exclusive_group(required=required)
    one.add_argument("--queue", type=str.strip, help="a queue's name")
    one.add_argument("--task", type=str.strip, help="a task's dotted name")
    one.add_argument("--service", type=str.strip, help="a service's name")
    _choosing.add_decision(parser, verb)
    return one


def has_target(options: Namespace) -> bool:
    return any(getattr(options, scope) is not None for scope in PAUSES)


def target(options: Namespace) -> tuple[Key.Kind, str]:
    scope = next(scope for scope in PAUSES if getattr(options, scope) is not None)
    return PAUSES[scope], pausing.find(PAUSES[scope], getattr(options, scope))


def previewed(data: dict[str, Any], lines: list[str]) -> Report:
    hint = "This was a preview. To do it, add --yes --as USERNAME --reason TEXT."
    return Report({**data, "done": False}, [*lines, hint])


def named_job(options: Namespace) -> Job:
    if (job := _choosing.visible(options, Job.objects.filter(pk=options.id)).first()) is None:
        raise CommandError(f"There is no job {options.id}.")
    return job


def on_job(
    options: Namespace, preview: Callable[[Job], list[str]], act: Callable[..., Job]
) -> Report:
    job = named_job(options)
    if options.yes:
        job = act(job, **_choosing.who_and_why(options))
    data = {"job": job.pk, "task": job.task, "state": job.state}
    line = f"Job {job.pk} of {job.task} is {job.state}."
    if not options.yes:
        told = preview(job)
        return previewed({**data, "preview": told}, [line, *told])
    stopping = [next_steps.for_job(job)] if job.cancel else []
    return Report({**data, "done": True}, [line, *stopping])


def described(hold: Hold) -> dict[str, Any]:
    return {
        "id": hold.key.pk,
        "kind": hold.kind,
        "name": hold.name,
        "key": hold.concurrency_key,
        "waiting": hold.waiting,
        "scheduled": hold.scheduled,
        "since": hold.since,
        "until": None if hold.kind == "breaker" else hold.until,
        "reason": hold.reason,
    }
