"""Resume a paused queue, task or service, or reset a tripped breaker."""

from argparse import ArgumentParser, Namespace

from django.core.management import CommandError

from ...models import Key
from ...monitoring import waits
from ...monitoring.inspection import next_steps
from ...services import pausing, roles
from . import Report, _choosing, _controlling


def add_arguments(parser: ArgumentParser) -> None:
    one = _controlling.add_target(parser, "resume it", required=True)
    one.add_argument("--breaker", type=int, metavar="ID", help="as `deadletter pause` lists it")


def run(options: Namespace) -> Report:
    hold = _find(options)
    data = _controlling.described(hold) | {"going": hold.going}
    told = next_steps.for_resuming(hold)
    if not options.yes:
        return _controlling.previewed(data, [f"{hold.kind_label}: {hold.title}", *told])
    pausing.resume(hold.key, **_choosing.who_and_why(options))
    return Report({**data, "done": True}, [f"{hold.title} was resumed.", *told])


def _find(options: Namespace) -> waits.Hold:
    holds = waits.holds(_choosing.user(options))
    if options.breaker is not None:
        found = [h for h in holds if (h.kind, h.key.pk) == ("breaker", options.breaker)]
        problem = f"There is no tripped breaker {options.breaker}."
    else:
        kind, name = _controlling.target(options)
        # The wait that a service has asked for ends in the same way as its pause.
        kinds = [kind, Key.Kind.SERVICE_LIMIT] if kind == Key.Kind.SERVICE_PAUSE else [kind]
        found = [h for each in kinds for h in holds if (h.key.kind, h.name) == (each, name)]
        problem = f"Nobody has paused {name}."
    if (user := _choosing.user(options)) and roles.whole_tasks(user, roles.VIEW) is not None:
        problem = "No such pause or breaker holds a job that you may see."
    if not found:
        raise CommandError(f"{problem} `deadletter pause` lists the pauses and breakers.")
    return found[0]
