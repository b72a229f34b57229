"""
Reports what the standard library's sockets do to the effect that is being watched.

Every client that is written in Python ends up in these few methods, so no SDK needs a case of its
own. Python's audit events are not enough: most clients raise none on a connection that is open.
"""

import asyncio
import logging
import os
import smtplib
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.utils.module_loading import import_string

from ...core.conf import cached_until_settings_change
from ...policy.recognise import mark_failure_to_connect
from .evidence import Traffic, watched
from .protocols import Bytes, Conversation

Method = Callable[..., Any]

# Taken at import, because a test library may have put a fake in its place by the first effect.
_Socket = socket.socket
# SDKs run these through `platform` and `ctypes.util`, to describe the machine.
_HARMLESS_PROGRAMS = {"file", "ldconfig", "uname"}
_CACHE_METHODS = "add decr delete delete_many get get_many has_key incr set set_many touch"

# By connection and not by context, because an event loop reads outside the task that wrote.
_conversations: WeakKeyDictionary[Any, Conversation] = WeakKeyDictionary()
_installing = threading.Lock()
# What each of `_hooks` was when `install` last ran.
_installed: list[Method] = []


def install() -> None:
    """
    Install the hooks that are missing. A process that runs no effect never pays for them.

    Every effect checks them, because undoing a test's patch may remove one.
    """
    owners, names, wrappers = _hooks()
    if list(map(getattr, owners, names)) == _installed:
        return
    with _installing:
        _listen()
        for owner, name, wrapper in zip(owners, names, wrappers, strict=True):
            method = getattr(owner, name)
            # Our wrappers are the functions that were defined in this module.
            if getattr(method, "__globals__", None) is not globals():
                setattr(owner, name, wraps(method)(wrapper(method)))
        _installed[:] = map(getattr, owners, names)


@cache
def _listen() -> None:
    sys.addaudithook(_audit)
    with suppress(ImportError):
        import_module("anymail.signals").post_send.connect(_anymail_sent)


@cached_until_settings_change
def _hooks() -> tuple[tuple[Any, ...], ...]:
    """Return the class, the name and the wrapper of each hooked method, as three columns."""
    hooks: list[tuple[type, str, Callable[[Method], Method]]] = [
        (_Socket, "connect", _connecting),
        (ssl.SSLSocket, "do_handshake", _connecting),
        (_Socket, "send sendall sendfile sendto", _writing),
        (_Socket, "sendmsg", _writing_several),
        (ssl.SSLSocket, "send write", _writing),
        (ssl.SSLObject, "write", _writing),
        (_Socket, "recv recv_into", _reading),
        (ssl.SSLSocket, "read", _reading),
        (ssl.SSLObject, "read", _reading),
        (smtplib.SMTP, "getreply", _awaiting_greeting),
        (asyncio.BaseEventLoop, "create_task", _starting_work),
        (ThreadPoolExecutor, "submit", _starting_work),
        (logging.Handler, "handle", _ignored),
        (CursorWrapper, "callproc execute executemany", _ignored),
        (BaseDatabaseWrapper, "close commit connect rollback set_autocommit", _ignored),
    ]
    for options in settings.CACHES.values():
        with suppress(Exception):  # Django reports a broken backend when the project uses it.
            hooks.append((import_string(options["BACKEND"]), _CACHE_METHODS, _ignored))
    rows = [(owner, name, wrap) for owner, names, wrap in hooks for name in names.split()]
    return tuple(zip(*(row for row in rows if hasattr(*row[:2])), strict=True))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and (traffic := watched.get()):
        _report(traffic, _EVENTS[event], *args)


def _report(traffic: Traffic, observe: Callable[..., None], *args: Any) -> None:
    """Call `observe` and never raise. What could not be observed leaves doubt."""
    try:
        observe(traffic, *args)
    except Exception:
        traffic.sent()


def _on_lookup(traffic: Traffic, *args: Any) -> None:
    traffic.used_network()


def _on_connect(traffic: Traffic, sock: socket.socket, address: Any) -> None:
    if sock.type == socket.SOCK_STREAM:
        traffic.connecting(sock.fileno())


def _on_http_send(traffic: Traffic, client: Any, data: Any) -> None:
    # pyOpenSSL writes from C. What has an `sslobj` is urllib3's TLS inside a proxy's TLS.
    if not isinstance(client.sock, _Socket) and not hasattr(client.sock, "sslobj"):
        traffic.sent()


def _on_program(traffic: Traffic, program: Any = "", *args: Any) -> None:
    path = program[0] if isinstance(program, list | tuple) else program
    if os.path.basename(os.fsdecode(path)) not in _HARMLESS_PROGRAMS:
        traffic.sent()


_EVENTS: dict[str, Callable[..., None]] = {
    "socket.getaddrinfo": _on_lookup,
    "socket.connect": _on_connect,
    "http.client.send": _on_http_send,
    "subprocess.Popen": _on_program,
    "_posixsubprocess.fork_exec": _on_program,
    "os.fork": _on_program,
    "os.forkpty": _on_program,
    "os.posix_spawn": _on_program,
    "os.system": _on_program,
}


def _connecting(method: Method) -> Method:
    def connect(sock: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(sock, *args, **kwargs)
        except OSError as error:
            if traffic := watched.get():
                _report(traffic, _on_connect_error, sock, error)
            raise

    return connect


def _on_connect_error(traffic: Traffic, sock: socket.socket, error: OSError) -> None:
    if not isinstance(error, BlockingIOError | ssl.SSLWantReadError | ssl.SSLWantWriteError):
        mark_failure_to_connect(error)
        traffic.explain(sock.fileno())
    elif isinstance(asyncio._get_running_loop(), asyncio.BaseEventLoop):
        # It is still connecting. Unlike uvloop, asyncio's own loop writes where we see it.
        traffic.explain(sock.fileno())


def _awaiting_greeting(method: Method) -> Method:
    """Note a mail server's greeting, which can refuse a connection before anything is written."""

    def getreply(client: Any) -> Any:
        if traffic := watched.get():
            _report(traffic, lambda traffic: traffic.explain(client.sock.fileno()))
        return method(client)

    return getreply


def _writing(method: Method) -> Method:
    # Under another library's patch there may be an earlier hook, which must not count it again.
    unwatched = _ignored(method)

    def write(connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (traffic := watched.get()) is None:
            return method(connection, *args, **kwargs)
        _report(traffic, _on_write, connection, *args[:1])
        return unwatched(connection, *args, **kwargs)

    return write


def _writing_several(method: Method) -> Method:
    unwatched = _ignored(method)

    def sendmsg(sock: Any, buffers: Any, /, *args: Any) -> Any:
        if traffic := watched.get():
            buffers = list(buffers)
            for data in buffers:
                _report(traffic, _on_write, sock, data)
        return unwatched(sock, buffers, *args)

    return sendmsg


def _on_write(traffic: Traffic, connection: Any, data: Bytes) -> None:
    conversation = _conversations.get(connection)
    if conversation is None or conversation.traffic is not traffic:
        if isinstance(connection, _Socket):
            if not _reaches_a_server(connection):
                return
            traffic.explain(connection.fileno())
        conversation = _conversations[connection] = Conversation(traffic)
    if data:
        conversation.wrote(data)


def _reaches_a_server(sock: socket.socket) -> bool:
    """Tell datagrams (metrics, name look-ups) and an event loop's socket pair from requests."""
    return sock.type == socket.SOCK_STREAM and (
        sock.family != socket.AF_UNIX or bool(sock.getpeername())
    )


def _reading(method: Method) -> Method:
    def read(connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(connection, *args, **kwargs)
        if conversation := _conversations.get(connection):
            _report(conversation.traffic, _on_read, conversation, result, *args, *kwargs.values())
        return result

    return read


def _on_read(traffic: Traffic, conversation: Conversation, result: Bytes | int, *args: Any) -> None:
    if isinstance(result, int):  # The bytes were put into a buffer, which is among the arguments.
        buffer = next(arg for arg in args if not isinstance(arg, int))
        result = memoryview(buffer)[:result]
    conversation.read(result)


def _starting_work(method: Method) -> Method:
    def start(*args: Any, **kwargs: Any) -> Any:
        work = method(*args, **kwargs)
        if traffic := watched.get():
            _report(traffic, Traffic.started, work)
        return work

    return start


def _ignored(method: Method) -> Method:
    """Run `method` outside any watch. Databases, caches and logs are not the outside world."""

    def unwatched(*args: Any, **kwargs: Any) -> Any:
        if watched.get() is None:
            return method(*args, **kwargs)
        token = watched.set(None)
        try:
            return method(*args, **kwargs)
        finally:
            watched.reset(token)

    return unwatched


def _anymail_sent(status: Any, **kwargs: Any) -> None:
    if traffic := watched.get():
        _report(traffic, _on_anymail_status, status)


def _on_anymail_status(traffic: Traffic, status: Any) -> None:
    """Note the recipients that a mail provider's API has refused in its answer's body."""
    for address, recipient in status.recipients.items():
        if recipient.status in {"failed", "invalid", "rejected"}:
            traffic.recipient_refused(address, recipient.status)
        else:
            traffic.sent()  # Mailjet answers 400 for a batch that it sent in part.
