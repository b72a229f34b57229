"""
Recognise other libraries' errors by their shape, so that none of them has to be installed.

`performed=False` lets an action be repeated, so it is set only where that is certain to be safe.
"""

import errno
import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from traceback import walk_tb
from typing import Any

from django.core import exceptions as django

from .. import errors

# (reason, whether it is certain that nothing was sent, classes). The first match wins.
NETWORK = [
    ("dns_failure", True, {"socket.gaierror", "urllib3.NameResolutionError"}),
    ("connection_refused", True, {"builtins.ConnectionRefusedError"}),
    ("bad_certificate", True, {"ssl.SSLCertVerificationError"}),
    ("connect_failed", True, {"httpx.ConnectError", "urllib3.NewConnectionError"}),
    ("connect_timeout", True, {"httpx.ConnectTimeout", "requests.ConnectTimeout"}),
    ("pool_timeout", True, {"httpx.PoolTimeout"}),
    ("timed_out", False, {"builtins.TimeoutError", "subprocess.TimeoutExpired"}),
    ("timed_out", False, {"httpx.TimeoutException", "requests.Timeout"}),
    ("connection_error", False, {"builtins.ConnectionError", "ssl.SSLEOFError"}),
    ("connection_error", False, {"http.BadStatusLine", "http.IncompleteRead"}),
    ("connection_error", False, {"smtplib.SMTPServerDisconnected", "urllib.ContentTooShortError"}),
    ("connection_error", False, {"requests.ConnectionError", "requests.ChunkedEncodingError"}),
    ("connection_error", False, {"httpx.NetworkError", "httpx.RemoteProtocolError"}),
    ("connection_error", False, {"httpx.ProxyError", "stripe.APIConnectionError"}),
]
UNREACHABLE = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}

# Each pattern is matched against the SQLSTATE, or the message where the driver gives none.
DATABASE = {
    "deadlock": r"40P01|deadlock detected",
    "serialization_failure": r"40001|could not serialize",
    "lock_timeout": r"55P03",
    "statement_timeout": r"57014",
    "database_locked": r"database (table |schema )?is locked",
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
    """One of our errors that says what kind of failure `error` is, or None. Never raises."""
    for family in (_django, _database, _stripe, _http, _smtp, _network):
        # Any attribute of a stranger's exception may be missing, of another type, or raise.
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
    # The SDK retries by itself and reports only its last try. The tries share their parameters,
    # credentials and idempotency key, so these answers hold for all of them. A 429 is given before
    # the key is looked up, and may follow a try that charged the card and lost its answer.
    certain = status in {400, 401, 402, 403, 404} or _stripe_tried_once(error)
    return _from_status(status, error.headers, certain and "stripe.IdempotencyError" not in classes)


def _stripe_tried_once(error: BaseException) -> bool:
    """Whether the call was made with `max_network_retries=0`. Only the stack shows it."""
    for frame in _frames(error):
        requestor = frame.f_locals.get("self")
        if type(requestor).__name__ == "_APIRequestor" and "options" in frame.f_locals:
            of_call = (frame.f_locals["options"] or {}).get("max_network_retries")
            return bool(
                (requestor._options.max_network_retries if of_call is None else of_call) == 0
            )
    return False


def _http(error: Any) -> errors.JobError | None:
    classes = _classes(error)
    if "urllib.HTTPError" in classes:
        return _from_status(error.code, error.headers, not _follows_another_request(error))
    if "requests.RetryError" in classes:
        last = re.search(r"too many (\d{3}) error responses", str(error))
        return _from_status(int(last[1]), None, False) if last else None
    response = error.response
    retries = getattr(getattr(response, "raw", None), "retries", None)
    # Other SDKs have errors of this shape too, but may have retried out of sight.
    certain = bool(classes & {"requests.HTTPError", "httpx.HTTPStatusError"}) and not (
        getattr(response, "history", None) or getattr(retries, "history", None)
    )
    return _from_status(response.status_code, getattr(response, "headers", None), certain)


def _from_status(status: object, headers: Any, certain: bool) -> errors.JobError | None:
    """`certain` says that no earlier request hides behind this answer."""
    if not isinstance(status, int) or not 400 <= status < 600:
        return None
    kind = HTTP.get(status, errors.InvalidInput if status < 500 else errors.Transient)
    refused = certain and status < 500 and status not in {408, 409}
    return kind(
        reason=f"http_{status:d}",
        retry_after=_retry_after(headers) if kind.category in errors.RETRYABLE else None,
        performed=False if refused else None,
    )


def _retry_after(headers: Any) -> float | None:
    with suppress(Exception):
        found = {name.lower(): str(value).strip() for name, value in headers.items()}
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", found["retry-after"]):
            return float(found["retry-after"])
        if until := _date(found["retry-after"]):
            # The server's own clock, because ours may differ from it by more than the wait.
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
    # smtplib raises these for a bad answer to QUIT or an overlong one, maybe after the mail went.
    doubt = any(frame.f_code.co_name in {"__exit__", "getreply"} for frame in _frames(error))
    return kind(reason=f"smtp_{code:d}", performed=None if doubt else False)


def _network(error: BaseException) -> errors.JobError | None:
    chain = _unwrap(error)
    classes = set().union(*map(_classes, chain))
    matches = [(reason, unsent) for reason, unsent, names in NETWORK if classes & names]
    if any(isinstance(link, OSError) and link.errno in UNREACHABLE for link in chain):
        matches.append(("unreachable", False))
    if not matches:
        return None
    reason, unsent = matches[0]
    # The standard library has one error for a time-out in connecting and in waiting for an answer.
    stack = {
        (f.f_globals.get("__name__"), f.f_code.co_name) for link in chain for f in _frames(link)
    }
    if ("socket", "create_connection") in stack:
        reason, unsent = "connect_timeout" if reason == "timed_out" else reason, True
    retried = "stripe.StripeError" in classes and not _stripe_tried_once(error)
    if retried or any(map(_follows_another_request, chain)):
        unsent = False
    return errors.Transient(reason=reason, performed=False if unsent else None)


def _unwrap(error: BaseException) -> list[BaseException]:
    """The error and, if it is an HTTP client's wrapper, the errors inside it."""
    wrappers = {"urllib.URLError", "requests.RequestException", "httpx.TransportError"}
    chain = [error]
    if _classes(error) & {*wrappers, "stripe.APIConnectionError"}:
        # Not `__context__`, which may be an earlier failure that the handler was dealing with.
        while len(chain) < 10:
            last = chain[-1]
            held = (getattr(last, "reason", None), *last.args, last.__cause__)
            inner = [item for item in held if isinstance(item, BaseException)]
            if not inner:
                break
            chain.append(inner[0])
    return chain


def _follows_another_request(error: BaseException) -> bool:
    """
    Whether the client was following a redirect or retrying, so that an earlier request may have
    done the work. Only the stack shows it.
    """
    for frame in _frames(error):
        match frame.f_code.co_name:
            case "http_error_302" | "resolve_redirects":  # urllib, requests
                return True
            case "_send_handling_redirects" if frame.f_locals.get("history"):  # httpx
                return True
            case "urlopen" if getattr(frame.f_locals.get("retries"), "history", None):  # urllib3
                return True
    return False


def _frames(error: BaseException) -> list[Any]:
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _classes(error: BaseException) -> frozenset[str]:
    kind: type = type(error)
    return _names_of(kind)


@lru_cache(1000)
def _names_of(kind: type) -> frozenset[str]:
    """Names such as "requests.Timeout": without the inner modules, which libraries rearrange."""
    return frozenset(f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in kind.__mro__)
