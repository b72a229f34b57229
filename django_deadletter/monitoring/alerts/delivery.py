"""Sends stored alerts and `job_dead` signals. Any call here may hang in a project's code."""

import time

import msgspec

from ...core.text import one_line
from ...models import AlertDelivery, DeadLetter
from ...models.alert import JOB_DEAD
from ...payloads.redaction import Redactor
from ...signals import job_dead
from ...store import alerts
from .alert import Alert
from .channels import CHANNELS, DeliveryFailed, logger, send_signal

# The supervisor replaces the maintenance process if one try takes longer than this.
TRY_SECONDS = 30.0
# The wait between tries starts at a minute and doubles, so the tries span two hours.
TRIES = 8
_FIRST_WAIT = 2 * TRY_SECONDS
_DISCARD_BATCH = 500


def send_next() -> bool:
    """
    Send one delivery, and return whether any was due.

    Alerts go before `job_dead` signals, of which there may be thousands.
    """
    if not AlertDelivery.objects.exists():
        return False
    return _try_once(alerts.due(list(CHANNELS)).first()) or signal_next_death()


def signal_next_death() -> bool:
    """Send one `job_dead` signal, or discard those with no receiver. Return whether any was due."""
    due = alerts.due([JOB_DEAD])
    if not job_dead.receivers:
        unwanted = list(due.values_list("pk", flat=True)[:_DISCARD_BATCH])
        return bool(unwanted and alerts.remove(unwanted))
    if (delivery := due.first()) and len(msgspec.json.decode(delivery.body)) > 1:
        alerts.split_deaths(delivery)
        return True
    return _try_once(delivery)


def _try_once(delivery: AlertDelivery | None) -> bool:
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
            # A channel that is slow to fail is left alone for a while, so the others get time.
            alerts.release(delivery, rest=3 * int(time.monotonic() - began))
            logger.warning(
                "%s was not delivered, and will be retried: %s", _name(delivery), problem
            )
    return True


def _send(delivery: AlertDelivery) -> str | None:
    """Send a delivery. Return what went wrong, or None."""
    try:
        if delivery.channel != JOB_DEAD:
            CHANNELS[delivery.channel](msgspec.json.decode(delivery.body, type=Alert))
            return None
        [(job_id, attempt)] = msgspec.json.decode(delivery.body)
        if letter := DeadLetter.objects.filter(job_id=job_id).first():
            send_signal(job_dead, DeadLetter, dead_letter=letter, attempt=attempt)
    except DeliveryFailed as error:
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
