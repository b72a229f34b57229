"""
Recognising other libraries' errors by class name and attributes, without importing them.

Here `performed=False` says only that the request which raised the error was refused. Other requests
may have gone before it, so `execution.traffic` decides whether an effect was performed.
"""

from contextlib import suppress
from typing import Any

from django.core import exceptions as django

from ... import errors
from . import database, http, network, protocols
from .http import is_refusal, read_response, recognise_status
from .libraries import cause_of, is_raised_by_its_library
from .network import mark_failure_to_connect, unwrap

__all__ = [
    "cause_of",
    "is_raised_by_its_library",
    "is_refusal",
    "mark_failure_to_connect",
    "read_response",
    "recognise",
    "recognise_status",
    "unwrap",
]


def recognise(error: BaseException) -> errors.JobError | None:
    """Return the `JobError` that a library's error stands for, or None. It never raises."""
    for family in _FAMILIES:
        # Any attribute of another library's exception may be missing, of another type, or raise.
        with suppress(Exception):
            if known := family(error):
                return known
    return None


def _django(error: BaseException) -> errors.JobError | None:
    if isinstance(error, django.ObjectDoesNotExist):
        return errors.NotFound(reason="does_not_exist")
    if isinstance(error, django.ValidationError):
        return errors.InvalidInput(reason="validation_error")
    if isinstance(error, django.PermissionDenied):
        return errors.Unauthorized(reason="permission_denied")
    return None


def _says_retryable(error: Any) -> errors.JobError | None:
    """Believe an error that only says to try again, as google-auth's does. A cause says more."""
    if error.retryable is True and cause_of(error) is None:
        return errors.Transient(reason="retryable")
    return None


# The first that knows an error decides.
_FAMILIES = (
    _django,
    database.recognise,
    http.stripe,
    http.elasticsearch_bulk,
    http.recognise,
    protocols.smtp,
    protocols.grpc,
    protocols.redis,
    protocols.ssh,
    network.recognise,
    _says_retryable,
)
