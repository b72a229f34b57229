"""
Makes each message that a cluster cannot open a dead letter of the task `send_again`.

django-q2 deletes a message with a bad signature, and its pusher dies of one that cannot be
unpickled.
"""

from hashlib import sha256
from typing import Any

from django.conf import settings
from django.core import signing
from django.db import close_old_connections
from django.utils import timezone
from django.utils.encoding import force_bytes
from django_q.brokers import get_broker
from django_q.conf import Conf
from django_q.signing import PickleSerializer, SignedPackage

from ...errors import UnknownTask
from ...policy.definitions import OPTIONS_ATTRIBUTE
from ...policy.sources import Ticket
from .. import faults
from ..delivery import Delivery, Start
from . import packages


def send_again(message: str) -> None:
    """Sign a message anew and enqueue it in this cluster. Jobs store this function's path."""
    package = _open(message, settings.SECRET_KEY_FALLBACKS)
    get_broker().enqueue(SignedPackage.dumps(package))


# The whole message is a secret, because nobody can tell which secrets are in it.
setattr(send_again, OPTIONS_ATTRIBUTE, {"secret_args": ["message"]})


def _open(message: str, old_keys: list[str | bytes]) -> Any:
    try:
        return signing.loads(
            message, Conf.SECRET_KEY, Conf.PREFIX, PickleSerializer, fallback_keys=old_keys
        )
    except signing.BadSignature:
        raise UnknownTask(
            "The message was not signed with this cluster's key and name. If its key was an "
            "earlier SECRET_KEY, put that in SECRET_KEY_FALLBACKS and replay it.",
            reason="bad_signature",
        ) from None
    except Exception as error:
        raise packages.unreadable(error) from error


class FilteringBroker:
    """Wraps the pusher's broker, and passes on only the messages that can be opened."""

    def __init__(self, broker: Any) -> None:
        self._broker = broker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._broker, name)

    def dequeue(self) -> list[Any]:
        return [item for item in self._broker.dequeue() or () if self._is_readable(*item)]

    def _is_readable(self, ack_id: Any, payload: str | bytes) -> bool:
        with faults.contained("A message of django-q2 that cannot be read could not be kept"):
            message = payload.decode("latin-1") if isinstance(payload, bytes) else payload
            try:
                _open(message, old_keys=[])
                return True
            except UnknownTask as error:
                if _record(message, error) and ack_id is not None:
                    self._broker.acknowledge(ack_id)
        return False


def _record(message: str, error: UnknownTask) -> bool:
    """Record an unreadable message, and return whether its row or the spool has it."""
    origin, name = sha256(force_bytes(message)).hexdigest()[:32], packages.name_of(send_again)
    package = {"id": origin, "name": origin, "func": name, "started": timezone.now()}
    package |= {"args": (message,), "kwargs": {}, "ack_failure": True}
    delivery = Delivery(packages.message_of(package, name, Ticket(origin), Conf.CLUSTER_NAME))
    if (start := delivery.begin(make=True)) is Start.RUN:
        delivery.fail(error)
    close_old_connections()
    return start is Start.DROP or delivery.is_kept
