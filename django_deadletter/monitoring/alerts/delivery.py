"""Sending what is stored, one delivery at a time. Any call here may hang in a project's code."""

import time

import msgspec

from ...core.text import one_line
from ...models import AlertDelivery, DeadLetter
from ...models.alert import JOB_DEAD
from ...payloads.redaction import Redactor
from ...signals import job_dead
from ...store import alerts
from .alert import Alert
from .channels import CHANNELS, NotTaken, logger, send_signal

# What the supervisor allows one try.
TRY_SECONDS = 30.0
# A minute after the first and then twice as long each time, so they span two hours.
TRIES = 8
_FIRST_WAIT = 2 * TRY_SECONDS
_UNHEARD_BATCH = 500


def send_next() -> bool:
    """Whether anything was due. Alerts come first, because deaths may come in thousands."""
    if not AlertDelivery.objects.exists():
        return False
    return _try(alerts.due(list(CHANNELS)).first()) or signal_next_death()


def signal_next_death() -> bool:
    due = alerts.due([JOB_DEAD])
    if not job_dead.receivers:
        unheard = list(due.values_list("pk", flat=True)[:_UNHEARD_BATCH])
        return bool(unheard and alerts.remove(unheard))
    if (delivery := due.first()) and len(msgspec.json.decode(delivery.body)) > 1:
        alerts.split_deaths(delivery)
        return True
    return _try(delivery)


def _try(delivery: AlertDelivery | None) -> bool:
    if delivery is None:
        return False
    if delivery.tries >= TRIES:
        _give_up(delivery, "it hung, or its process ended")
    elif alerts.begin(delivery, _FIRST_WAIT, _FIRST_WAIT * 2**delivery.tries):
        began = time.monotonic()
        if (problem := _send(delivery)) is None:
            alerts.remove([delivery.pk])
        elif delivery.tries + 1 >= TRIES:
            _give_up(delivery, problem)
        else:
            # A channel that is slow to fail rests, and leaves the time to the others.
            alerts.release(delivery, rest=3 * int(time.monotonic() - began))
            logger.warning(
                "%s was not delivered, and will be retried: %s", _name(delivery), problem
            )
    return True


def _send(delivery: AlertDelivery) -> str | None:
    """Returns what went wrong."""
    try:
        if delivery.channel != JOB_DEAD:
            CHANNELS[delivery.channel](msgspec.json.decode(delivery.body, type=Alert))
            return None
        [(job_id, attempt)] = msgspec.json.decode(delivery.body)
        if letter := DeadLetter.objects.filter(job_id=job_id).first():
            send_signal(job_dead, DeadLetter, dead_letter=letter, attempt=attempt)
    except NotTaken as error:
        return str(error)
    except Exception as error:
        return Redactor().brief(error)
    return None


def _give_up(delivery: AlertDelivery, problem: str) -> None:
    if alerts.remove([delivery.pk]):
        logger.error("%s was given up after %d tries: %s", _name(delivery), TRIES, problem)


def _name(delivery: AlertDelivery) -> str:
    body = msgspec.json.decode(delivery.body)
    if delivery.channel == JOB_DEAD:
        return f"The signal job_dead for job {body[0][0]}"
    return f"The alert {one_line(body['summary'])!r} by {delivery.channel}"
