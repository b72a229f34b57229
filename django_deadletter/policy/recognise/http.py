"""What an HTTP answer means, and where clients keep it in their errors."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from ... import errors
from .libraries import class_names

Kind = type[errors.JobError]

STATUSES: dict[int, Kind] = {
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    404: errors.NotFound,
    408: errors.Transient,
    410: errors.NotFound,
    425: errors.Transient,
    429: errors.Throttled,
}
# What these mean when they come with `Retry-After`.
_WITH_A_WAIT: dict[int, Kind] = {
    403: errors.Throttled,
    409: errors.Transient,
    413: errors.Throttled,
}

# The codes in an answer's body that overrule its status, in lower case.
_OUT_OF_CREDIT = {"insufficient_quota"}
_THROTTLES = {
    # Stripe, Anthropic, OpenAI and Google.
    "rate_limit",
    "rate_limit_error",
    "rate_limit_exceeded",
    "ratelimitexceeded",
    "userratelimitexceeded",
    # AWS, as botocore lists them.
    "bandwidthlimitexceeded",
    "ec2throttledexception",
    "limitexceededexception",
    "provisionedthroughputexceededexception",
    "requestlimitexceeded",
    "requestthrottled",
    "requestthrottledexception",
    "slowdown",
    "throttledexception",
    "throttling",
    "throttlingexception",
    "toomanyrequestsexception",
}
# These are no refusals: this request, or an earlier one like it, may still be performed.
_UNFINISHED = {
    "idempotency_key_in_use",
    "priorrequestnotcomplete",
    "requesttimeout",
    "requesttimeoutexception",
    "transactioninprogressexception",
}
# What a stream that began with a 200 sends in place of a 5xx.
_BROKEN_STREAM = {
    "api_error",
    "internalserverexception",
    "overloaded_error",
    "server_error",
    "serviceunavailableexception",
}
# It matches in JSON, and in the text of a dictionary.
_CODE = re.compile(r"""["'](?:code|reason|type)["']\s*:\s*["'](\w+)["']""")
_LONGEST_BODY = 10_000


def recognise(error: Any) -> errors.JobError | None:
    status, headers = _find_answer(error)
    body = _find_body(error)
    if known := recognise_status(status, headers, body):
        return known
    if class_names(error) & {"anthropic.APIError", "botocore.EventStreamError", "openai.APIError"}:
        codes = _codes(body)
        if found := codes & _THROTTLES:
            return errors.Throttled(reason=min(found))
        if found := codes & _BROKEN_STREAM:
            return errors.Transient(reason=min(found))
    return None


def stripe(error: Any) -> errors.JobError | None:
    classes = class_names(error)
    if "stripe.StripeError" not in classes:
        return None
    if "stripe.AuthenticationError" in classes and error.http_status is None:
        return errors.Unauthorized(reason="no_api_key", performed=False)
    status = 429 if "stripe.RateLimitError" in classes else error.http_status
    if status == 409:  # Another request has the key or the object. Stripe's client retries it too.
        return errors.Transient(reason="http_409", retry_after=_retry_after(_lower(error.headers)))
    known = recognise_status(status, error.headers, _find_body(error))
    if known and "stripe.IdempotencyError" in classes:
        known.performed = None  # An earlier request with this key got through.
    return known


def elasticsearch_bulk(error: Any) -> errors.JobError | None:
    """Recognise a bulk request whose failed documents may all pass. Its others were written."""
    if "elasticsearch.BulkIndexError" not in class_names(error):
        return None
    statuses = {result["status"] for item in error.errors for result in item.values()}
    if all(status == 429 or status >= 500 for status in statuses):
        kind = errors.Throttled if statuses == {429} else errors.Transient
        return kind(reason=f"http_{max(statuses):d}")
    return None


def _find_answer(error: Any) -> tuple[object, Any]:
    """Return the status and headers that an error holds, or two Nones."""
    if class_names(error) & {"requests.RetryError", "urllib3.ResponseError"}:
        last = re.search(r"too many (\d{3}) error responses", str(error))
        return last and int(last[1]), None
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):  # botocore
        return metadata["HTTPStatusCode"], metadata.get("HTTPHeaders")
    if hasattr(response, "status_code"):
        return response.status_code, getattr(response, "headers", None)
    holders = [error, response, getattr(error, "resp", None), getattr(error, "meta", None)]
    if type(error).__module__ != "builtins":
        holders += error.args
    for status, headers in map(read_response, holders):
        if status is not None:
            return status, headers
    # A status alone may be one that the project means to send. Twilio's has its request's address.
    return getattr(error, "status", None) if hasattr(error, "uri") else None, None


def _find_body(error: Any) -> str:
    """Return the start of the answer's body if the client has read it. This never reads more."""
    with suppress(Exception):
        response = getattr(error, "response", None)
        bodies = [
            response.get("Error") if isinstance(response, dict) else None,  # botocore
            *(getattr(error, name, None) for name in ("body", "content", "data", "http_body")),
            getattr(response, "_content", None),  # requests and httpx
        ]
        body = next(body for body in bodies if body and isinstance(body, bytes | str | dict))
        if isinstance(body, bytes):
            return body[:_LONGEST_BODY].decode(errors="replace")
        return str(body)[:_LONGEST_BODY]
    return ""


def read_response(response: Any) -> tuple[int | None, Any]:
    """Return the status and headers of anything that has both, or two Nones. It never raises."""
    with suppress(Exception):
        # httplib2's response is the dictionary of its headers.
        headers = response if "httplib2.Response" in class_names(response) else response.headers
        for name in ("status_code", "status", "errcode"):
            if isinstance(status := getattr(response, name, None), int):
                return status, headers
    return None, None


def is_refusal(status: int) -> bool:
    """Whether an HTTP status says that nothing was done. A 408 or a 409 may follow some work."""
    return 400 <= status < 500 and status not in {408, 409}


def recognise_status(status: object, headers: Any, body: str = "") -> errors.JobError | None:
    """Return the error that an HTTP answer stands for, or None if its status is no failure."""
    if not isinstance(status, int) or not 400 <= status < 600:
        return None
    headers = _lower(headers)
    kind = _kind(status, headers, body)
    wait = _retry_after(headers) if kind.category in errors.RETRYABLE else None
    if wait is None and kind is errors.Throttled:
        wait = _until_limit_resets(headers)
    is_refused = is_refusal(status) and not _codes(body) & _UNFINISHED
    return kind(
        reason=f"http_{status:d}", retry_after=wait, performed=False if is_refused else None
    )


def _kind(status: int, headers: dict[str, str], body: str) -> Kind:
    codes = _codes(body)
    if codes & _OUT_OF_CREDIT:
        return errors.Unauthorized
    if codes & _THROTTLES:
        return errors.Throttled
    if codes & _UNFINISHED:
        return errors.Transient
    if status == 403 and (_is_limit_used(headers) or "rate limit" in body.lower()):
        return errors.Throttled
    if status in _WITH_A_WAIT and "retry-after" in headers:
        return _WITH_A_WAIT[status]
    return STATUSES.get(status, errors.InvalidInput if status < 500 else errors.Transient)


def _codes(body: str) -> set[str]:
    return set(_CODE.findall(body.lower()))


def _lower(headers: Any) -> dict[str, str]:
    with suppress(Exception):
        return {name.lower(): str(value).strip() for name, value in headers.items()}
    return {}


def _retry_after(headers: dict[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    until = _date(value)
    return _seconds_until(until.timestamp(), headers) if until else None


def _is_limit_used(headers: dict[str, str]) -> bool:
    return headers.get("x-ratelimit-remaining") == "0"


def _until_limit_resets(headers: dict[str, str]) -> float | None:
    # GitHub gives a Unix time. Others put seconds or milliseconds there, which have other lengths.
    reset = headers.get("x-ratelimit-reset", "")
    if _is_limit_used(headers) and re.fullmatch(r"[0-9]{10}", reset):
        return _seconds_until(int(reset), headers)
    return None


def _seconds_until(timestamp: float, headers: dict[str, str]) -> float:
    # Use the server's own clock, because ours may differ from it by more than the wait.
    now = _date(headers.get("date", "")) or datetime.now(UTC)
    return max(0.0, timestamp - now.timestamp())


def _date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    return None
