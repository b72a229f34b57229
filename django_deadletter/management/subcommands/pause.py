"""Pause a queue, a task or a service. With none, list the pauses and outages."""

from argparse import ArgumentParser, Namespace

from django.core.management import CommandError

from ...client.results import moment
from ...models import Job
from ...monitoring import waits
from ...services import pausing, roles
from . import Exit, Report, _choosing, _controlling
from ._choosing import iso_time
from ._terminal import cell, table

_STOPPED_SHOWN = 100


def add_arguments(parser: ArgumentParser) -> None:
    _controlling.add_target(parser, "pause it", required=False)
    parser.add_argument(
        "--until", type=iso_time, metavar="TIME", help="resume then, such as 2030-01-31T06:00"
    )


def run(options: Namespace) -> Report:
    if not _controlling.has_target(options):
        if options.yes or options.until or options.reason:
            raise CommandError("Give --queue, --task or --service.", returncode=Exit.USAGE)
        return _list(options)
    kind, name = _controlling.target(options)
    until = moment(end) if (end := pausing.checked_until(options.until)) else None
    queued = waits.queued(kind, name, _choosing.visible(options, Job.objects.all())).count()
    data = {"kind": kind.removesuffix("_pause"), "name": name, "until": until, "queued": queued}
    span = f"until {cell(until) if until else 'it is resumed'}"
    if not options.yes:
        told = f"{name} would be paused {span}. Running jobs finish. Queued now: {queued:,}."
        again = ["It is paused already. This would replace the end and the reason of that pause."]
        return _controlling.previewed(data, [told, *(again if pausing.keys_of(kind, name) else ())])
    pausing.pause(kind, name, until=options.until, **_choosing.who_and_why(options))
    return Report({**data, "done": True}, [f"{name} is paused {span}."])


def _list(options: Namespace) -> Report:
    if user := _choosing.user(options):
        roles.require(user, roles.VIEW)
    rows = [_controlling.described(hold) for hold in waits.holds(user)]
    cells = [{**row, "id": str(row["id"])}.values() for row in rows]
    lines = table(list(rows[0]), map(list, cells)) if rows else ["Nothing is paused."]
    if not rows and user and roles.whole_tasks(user, roles.VIEW) is not None:
        lines = ["No pause or breaker holds a job that you may see."]
    keys, count = waits.stopped_keys(user, _STOPPED_SHOWN)
    stopped = [
        {"task": k.letter.task, "key": k.name, "waiting": k.waiting, "dead_letter": k.letter.pk}
        for k in keys
    ]
    if stopped:
        listed = ([k.letter.task, k.name, k.waiting, str(k.letter.pk)] for k in keys)
        lines += ["", f"Stopped ordering keys ({len(keys):,} of {count:,}):"]
        lines += table(["task", "key", "waiting", "behind dead letter"], listed)
    return Report({"pauses": rows, "stopped_ordering_keys": stopped}, lines)
