"""
Recognising other libraries' errors by class name and attributes, without importing them.

Here `performed=False` says only that the request which raised the error was refused. Other requests
may have gone before it, so `execution.traffic` decides whether an effect was performed.
"""

import errno
import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any

from django.core import exceptions as django

from .. import errors

# (reason, whether the client failed before it could send, classes). The first match wins.
NETWORK = [
    ("dns_failure", True, {"socket.gaierror", "urllib3.NameResolutionError"}),
    ("dns_failure", True, {"httplib2.ServerNotFoundError"}),
    ("connection_refused", True, {"builtins.ConnectionRefusedError"}),
    ("bad_certificate", True, {"ssl.SSLCertVerificationError"}),
    ("connect_failed", True, {"httpx.ConnectError", "urllib3.NewConnectionError"}),
    ("connect_failed", True, {"botocore.EndpointConnectionError"}),
    ("connect_timeout", True, {"httpx.ConnectTimeout", "requests.ConnectTimeout"}),
    ("connect_timeout", True, {"aiohttp.ConnectionTimeoutError", "botocore.ConnectTimeoutError"}),
    ("pool_timeout", True, {"httpx.PoolTimeout"}),
    ("timed_out", False, {"builtins.TimeoutError", "subprocess.TimeoutExpired"}),
    ("timed_out", False, {"httpx.TimeoutException", "requests.Timeout"}),
    ("connection_error", True, {"httpx.ProxyError", "requests.ProxyError"}),
    ("connection_error", False, {"builtins.ConnectionError", "ssl.SSLEOFError"}),
    ("connection_error", False, {"http.BadStatusLine", "http.IncompleteRead"}),
    ("connection_error", False, {"smtplib.SMTPServerDisconnected", "urllib.ContentTooShortError"}),
    ("connection_error", False, {"requests.ConnectionError", "requests.ChunkedEncodingError"}),
    ("connection_error", False, {"httpx.NetworkError", "httpx.RemoteProtocolError"}),
    ("connection_error", False, {"stripe.APIConnectionError"}),
]
UNREACHABLE = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
# The errors in which HTTP clients wrap a network error.
_WRAPPERS = {"urllib.URLError", "requests.RequestException", "stripe.APIConnectionError"}
_WRAPPERS |= {"httpx.TransportError", "httpx2.TransportError"}
_FAILED_TO_CONNECT = "_deadletter_failed_to_connect"

# Each pattern is matched against the SQLSTATE, or the message where the driver gives none.
DATABASE = {
    "deadlock": r"40P01|deadlock detected",
    "serialization_failure": r"40001|could not serialize",
    "lock_timeout": r"55P03",
    "statement_timeout": r"57014",
    "database_locked": r"database (table |schema )?is locked",
    "database_full": r"53100|database or disk is full",
    # After a failover, a kept connection may lead to a server that is now a replica.
    "database_read_only": r"25006",
    "database_unavailable": r"08\w{3}$|25P0[34]|53300|57P0[1235]|server closed the connection"
    r"|(the )?connection (is|already) closed"
    # psycopg's words when both the server and a pooler report a loss during a COMMIT.
    r"|received \d+ results from command",
}

HTTP: dict[int, type[errors.JobError]] = {
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    404: errors.NotFound,
    408: errors.Transient,
    410: errors.NotFound,
    429: errors.Throttled,
}


def recognise(error: BaseException) -> errors.JobError | None:
    """Return the `JobError` that a library's error stands for, or None. It never raises."""
    for family in (_django, _database, _stripe, _http, _smtp, _network):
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


def _database(error: BaseException) -> errors.JobError | None:
    if not _classes(error) & {"django.Error", "psycopg.Error", "psycopg2.Error", "sqlite3.Error"}:
        return None
    # Django's wrapper keeps only the message. The driver's error is its cause.
    driver = (error.__cause__ or error) if "django.Error" in _classes(error) else error
    state = getattr(driver, "sqlstate", None) or getattr(driver, "pgcode", None)
    for reason, pattern in DATABASE.items():
        if re.match(pattern, state or str(driver)):
            return errors.Transient(reason=reason)
    # With no SQLSTATE, the server never answered.
    if not state and _classes(driver) & {"psycopg.OperationalError", "psycopg2.OperationalError"}:
        return errors.Transient(reason="database_unavailable")
    return None


def _stripe(error: Any) -> errors.JobError | None:
    classes = _classes(error)
    if "stripe.StripeError" not in classes:
        return None
    if "stripe.AuthenticationError" in classes and error.http_status is None:
        return errors.Unauthorized(reason="no_api_key", performed=False)
    status = 429 if "stripe.RateLimitError" in classes else error.http_status
    known = recognise_status(status, error.headers)
    if known and "stripe.IdempotencyError" in classes:
        known.performed = None  # An earlier request with this key got through.
    return known


def _http(error: Any) -> errors.JobError | None:
    if "requests.RetryError" in _classes(error):
        last = re.search(r"too many (\d{3}) error responses", str(error))
        return recognise_status(int(last[1]), None) if last else None
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):  # botocore
        return recognise_status(metadata["HTTPStatusCode"], metadata.get("HTTPHeaders"))
    if hasattr(response, "status_code"):
        return recognise_status(response.status_code, getattr(response, "headers", None))
    for holder in (error, response, getattr(error, "resp", None)):
        if known := recognise_status(*read_response(holder)):
            return known
    return None


def read_response(response: Any) -> tuple[int | None, Any]:
    """Return the status and headers of anything that has both, or two Nones. It never raises."""
    with suppress(Exception):
        # httplib2's response is the dictionary of its headers.
        headers = response if "httplib2.Response" in _classes(response) else response.headers
        for name in ("status_code", "status", "errcode"):
            if isinstance(status := getattr(response, name, None), int):
                return status, headers
    return None, None


def is_refusal(status: int) -> bool:
    """Whether an HTTP status says that nothing was done. A 408 or a 409 may follow some work."""
    return 400 <= status < 500 and status not in {408, 409}


def recognise_status(status: object, headers: Any) -> errors.JobError | None:
    """Return the error that an HTTP status stands for, or None if the status is no failure."""
    if not isinstance(status, int) or not 400 <= status < 600:
        return None
    kind = HTTP.get(status, errors.InvalidInput if status < 500 else errors.Transient)
    return kind(
        reason=f"http_{status:d}",
        retry_after=_retry_after(headers) if kind.category in errors.RETRYABLE else None,
        performed=False if is_refusal(status) else None,
    )


def _retry_after(headers: Any) -> float | None:
    with suppress(Exception):
        found = {name.lower(): str(value).strip() for name, value in headers.items()}
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", found["retry-after"]):
            return float(found["retry-after"])
        if until := _date(found["retry-after"]):
            # Use the server's own clock, because ours may differ from it by more than the wait.
            now = _date(found.get("date", "")) or datetime.now(UTC)
            return max(0.0, (until - now).total_seconds())
    return None


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    return None


def _smtp(error: Any) -> errors.JobError | None:
    classes = _classes(error)
    if "smtplib.SMTPRecipientsRefused" in classes:
        # Nobody got the mail. The lowest code wins, because a retry can still reach a 4xx.
        code = min(code for code, _ in error.recipients.values())
    elif "smtplib.SMTPResponseException" in classes:
        code = error.smtp_code
    else:
        return None
    if not 400 <= code < 600:
        return None
    kind: type[errors.JobError] = errors.InvalidInput
    if code < 500:
        kind = errors.Transient
    elif code == 530 or "smtplib.SMTPAuthenticationError" in classes:
        kind = errors.Unauthorized
    return kind(reason=f"smtp_{code:d}", performed=False)


def mark_failure_to_connect(error: OSError) -> None:
    """Mark an error as raised while connecting, as a later time-out looks just the same."""
    vars(error)[_FAILED_TO_CONNECT] = True


def _network(error: BaseException) -> errors.JobError | None:
    chain = unwrap(error)
    classes = set().union(*map(_classes, chain))
    matches = [(reason, unsent) for reason, unsent, names in NETWORK if classes & names]
    if any(isinstance(link, OSError) and link.errno in UNREACHABLE for link in chain):
        matches.append(("unreachable", False))
    if not matches:
        return None
    reason, unsent = matches[0]
    if any(_FAILED_TO_CONNECT in vars(link) for link in chain):
        reason, unsent = "connect_timeout" if reason == "timed_out" else reason, True
    return errors.Transient(reason=reason, performed=False if unsent else None)


def unwrap(error: BaseException) -> list[BaseException]:
    """Return the error and, if it is an HTTP client's wrapper, the errors inside it."""
    chain = [error]
    if _classes(error) & _WRAPPERS:
        # Ignore `__context__`, which may be an earlier failure that the handler had caught.
        while len(chain) < 10:
            last = chain[-1]
            held = (getattr(last, "reason", None), *last.args, last.__cause__)
            inner = [item for item in held if isinstance(item, BaseException)]
            if not inner:
                break
            chain.append(inner[0])
    return chain


def _classes(value: object) -> frozenset[str]:
    kind: type = type(value)
    return _names_of(kind)


@lru_cache(1000)
def _names_of(kind: type) -> frozenset[str]:
    """
    Return names such as "requests.Timeout" for a class and its bases.

    The inner modules are left out, because libraries rearrange them.
    """
    return frozenset(f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in kind.__mro__)
