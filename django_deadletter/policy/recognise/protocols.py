"""What servers answer in protocols other than HTTP: SMTP, gRPC, Redis's and SSH."""

import re
from typing import Any

from ... import errors
from .libraries import class_names, raised_in

GRPC: dict[str, type[errors.JobError]] = {
    "ABORTED": errors.Transient,
    "DEADLINE_EXCEEDED": errors.Transient,
    "INTERNAL": errors.Transient,
    "INVALID_ARGUMENT": errors.InvalidInput,
    "NOT_FOUND": errors.NotFound,
    "PERMISSION_DENIED": errors.Unauthorized,
    "RESOURCE_EXHAUSTED": errors.Throttled,
    "UNAUTHENTICATED": errors.Unauthorized,
    "UNAVAILABLE": errors.Transient,
}

# The reason for each class of redis-py that reports a passing state of the server.
REDIS = {
    "redis.BusyLoadingError": "redis_loading",
    "redis.ClusterDownError": "redis_cluster_down",
    "redis.OutOfMemoryError": "redis_full",
    "redis.ReadOnlyError": "redis_read_only",
    "redis.RedisClusterUnreachableError": "redis_cluster_down",
    "redis.SlotNotCoveredError": "redis_cluster_down",
    "redis.TryAgainError": "redis_try_again",
}
# The states that have no class. A pipeline puts its own words first.
_REDIS_STATE = re.compile(r"(?:^|caused error: \W*)(BUSY|MISCONF|NOREPLICAS) ")

# paramiko has one class for a lost connection and for a wrong key file.
_SSH_LOST = re.compile(
    "Error reading SSH protocol banner|No existing session|SSH session not active"
    "|Server connection dropped|Socket is closed|Timeout opening channel|Authentication timeout"
    "|Authentication failed: transport shut down"
)


def smtp(error: Any) -> errors.JobError | None:
    classes = class_names(error)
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


def grpc(error: Any) -> errors.JobError | None:
    """Recognise a gRPC status. It is never a refusal: the client's tries cannot be seen."""
    if "grpc.RpcError" in class_names(error):
        call, code = error, error.code().name
    else:  # Google's Cloud clients
        call, code = error.response, error.grpc_status_code.name
    if (kind := GRPC.get(code)) is None:
        return None
    if kind is errors.Throttled and "larger than max" in str(error):
        kind = errors.InvalidInput  # It is the message that is too large.
    trailers = call.trailing_metadata() if hasattr(call, "trailing_metadata") else None
    wait = dict(iter(trailers or ())).get("grpc-retry-pushback-ms", "")
    retry_after = int(wait) / 1000 if wait.isdecimal() else None
    return kind(reason=f"grpc_{code.lower()}", retry_after=retry_after)


def redis(error: BaseException) -> errors.JobError | None:
    classes = class_names(error)
    # These are connection errors to redis-py.
    if classes & {"redis.AuthenticationError", "redis.AuthorizationError"}:
        return errors.Unauthorized(reason="redis_authentication")
    if known := classes & REDIS.keys():
        return errors.Transient(reason=REDIS[min(known)])
    if "redis.ResponseError" in classes and (state := _REDIS_STATE.search(str(error))):
        return errors.Transient(reason=f"redis_{state[1].lower()}")
    return None


def ssh(error: BaseException) -> errors.JobError | None:
    # Some are built-in errors, which only their origin tells from others.
    if raised_in(error) != "paramiko":
        return None
    is_lost = isinstance(error, EOFError) or _SSH_LOST.match(str(error))
    return errors.Transient(reason="connection_error") if is_lost else None
