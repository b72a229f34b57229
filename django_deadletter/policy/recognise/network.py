"""Connections that could not be made, broke or timed out, whichever client reports them."""

import errno

from ... import errors
from .libraries import cause_of, class_names

# (reason, whether the client failed before it could send, classes). The first match wins.
NETWORK = [
    ("dns_failure", True, {"socket.gaierror", "urllib3.NameResolutionError"}),
    ("dns_failure", True, {"httplib2.ServerNotFoundError"}),
    ("connection_refused", True, {"builtins.ConnectionRefusedError"}),
    ("bad_certificate", True, {"ssl.SSLCertVerificationError"}),
    ("connect_failed", True, {"httpx.ConnectError", "urllib3.NewConnectionError"}),
    ("connect_failed", True, {"botocore.EndpointConnectionError"}),
    ("connect_failed", True, {"paramiko.NoValidConnectionsError"}),
    ("connect_timeout", True, {"httpx.ConnectTimeout", "requests.ConnectTimeout"}),
    ("connect_timeout", True, {"aiohttp.ConnectionTimeoutError", "botocore.ConnectTimeoutError"}),
    ("pool_timeout", True, {"httpx.PoolTimeout", "urllib3.EmptyPoolError"}),
    ("timed_out", False, {"builtins.TimeoutError", "subprocess.TimeoutExpired"}),
    ("timed_out", False, {"httpx.TimeoutException", "requests.Timeout"}),
    ("timed_out", False, {"*.TimeoutError", "*.ConnectionTimeout"}),
    ("connection_error", True, {"httpx.ProxyError", "requests.ProxyError"}),
    ("connection_error", False, {"builtins.ConnectionError", "ssl.SSLEOFError"}),
    ("connection_error", False, {"http.BadStatusLine", "http.IncompleteRead"}),
    ("connection_error", False, {"smtplib.SMTPServerDisconnected", "urllib.ContentTooShortError"}),
    ("connection_error", False, {"requests.ConnectionError", "requests.ChunkedEncodingError"}),
    ("connection_error", False, {"httpx.NetworkError", "httpx.RemoteProtocolError"}),
    ("connection_error", False, {"aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError"}),
    ("connection_error", False, {"botocore.ConnectionClosedError", "botocore.IncompleteReadError"}),
    ("connection_error", False, {"urllib3.ProtocolError", "stripe.APIConnectionError"}),
    ("connection_error", False, {"*.ConnectionError"}),
]
UNREACHABLE = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
# The errors in which clients wrap a network error.
_WRAPPERS = {"urllib.URLError", "requests.RequestException", "stripe.APIConnectionError"}
_WRAPPERS |= {"httpx.TransportError", "urllib3.HTTPError", "aiohttp.ClientConnectionError"}
_WRAPPERS |= {"*.ConnectionError", "*.TimeoutError", "*.ConnectionTimeout"}
_FAILED_TO_CONNECT = "_deadletter_failed_to_connect"


def mark_failure_to_connect(error: OSError) -> None:
    """Mark an error as raised while connecting, as a later time-out looks just the same."""
    vars(error)[_FAILED_TO_CONNECT] = True


def recognise(error: BaseException) -> errors.JobError | None:
    chain = unwrap(error)
    classes = set().union(*map(class_names, chain))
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
    """Return the error and, if it is a client's wrapper, the errors inside it."""
    chain = [error]
    if class_names(error) & _WRAPPERS:
        while len(chain) < 10:
            last = chain[-1]
            held = (getattr(last, "reason", None), *last.args, cause_of(last))
            inner = [item for item in held if isinstance(item, BaseException)]
            if not inner:
                break
            chain.append(inner[0])
    return chain
