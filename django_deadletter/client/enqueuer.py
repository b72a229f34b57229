"""What is enqueueing a job: another job, or a request."""

import re
import threading
from functools import cached_property
from typing import Any

from django.core.handlers.wsgi import get_path_info
from django.core.signals import request_finished, request_started
from django.urls import resolve

from ..core.conf import cached_until_settings_change
from ..core.records import Enqueuer
from ..core.text import one_line
from ..payloads import encoding
from ..payloads.redaction import MASK, Redactor
from . import context

# The first of these that a request has gives its id.
_ID_HEADERS = ("x-request-id", "x-correlation-id", "correlation-id", "traceparent")
_ID = re.compile(r"[\w.:=/+|-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
# A route that is a regular expression is shown like one that is not.
_GROUP, _SYNTAX = re.compile(r"\(\?P(<\w+>)[^()]*\)"), re.compile(r"\\Z|[$^\\]|(?<=/)\?")
# A webhook's route may be made from a secret setting.
_TOKEN = re.compile(r"(?<![\w:-])(?=[\w:-]*\d)(?![a-z_-]*\d{1,4}[a-z_-]*(?![\w:-]))[\w:-]{16,}")

# Under ASGI too, a request's synchronous code has a thread to itself, and `aenqueue` runs there.
# A context variable would not do: before Django 6.1, what a signal's receiver sets is lost.
_this_thread = threading.local()


class _Request:
    """A request in progress. Nothing is read from it until it enqueues a job."""

    def __init__(self, environ: Any, scope: Any) -> None:
        self._environ, self._scope = environ, scope

    @cached_property
    def as_enqueuer(self) -> Enqueuer:
        if environ := self._environ:
            method, path = environ.get("REQUEST_METHOD", ""), get_path_info(environ)
            ids = [environ.get(f"HTTP_{name.upper().replace('-', '_')}") for name in _ID_HEADERS]
        else:
            scope = self._scope
            method, path = scope["method"], scope["path"].removeprefix(scope.get("root_path", ""))
            headers = dict(scope.get("headers", ()))
            ids = [headers.get(name.encode(), b"").decode("latin-1") for name in _ID_HEADERS]
        request = one_line(f"{method[:10]} {_route(path)}".strip())
        return Enqueuer(request=request, request_id=next(filter(None, map(_usable_id, ids)), None))


def follow_requests() -> None:
    request_started.connect(_begin_request)
    request_finished.connect(_end_request)


def _begin_request(environ: Any = None, scope: Any = None, **kwargs: Any) -> None:
    _this_thread.request = _Request(environ, scope) if environ or scope else None


def _end_request(**kwargs: Any) -> None:
    _this_thread.request = None


def current(metadata: str) -> Enqueuer | None:
    """Return what is enqueueing, if that is known. A `request_id` in the metadata comes first."""
    found = None
    if job := context.job_here():
        found = Enqueuer(parent=int(job.id)) if job.id else None
    elif request := getattr(_this_thread, "request", None):
        found = request.as_enqueuer
    if '"request_id"' in metadata and (
        own := _usable_id(encoding.load(metadata).get("request_id"))
    ):
        return (found or Enqueuer())._replace(request_id=own)
    return found


def _route(path: str) -> str:
    """Return the URL pattern that a path matches. The path itself may hold a token."""
    try:
        return _shown(resolve(path).route)
    except Exception:  # No pattern matches, or a path converter no longer finds its object.
        return ""


@cached_until_settings_change
def _shown(route: str) -> str:
    return Redactor().text("/" + _TOKEN.sub(MASK, _SYNTAX.sub("", _GROUP.sub(r"\1", route))))


def _usable_id(given: object) -> str | None:
    """Return a request's id as it is stored. Any client can send one, so nonsense is dropped."""
    text = str(given).strip() if isinstance(given, str | int) else ""
    if trace := _TRACEPARENT.fullmatch(text):
        return trace[1]
    if not _ID.fullmatch(text):
        return None
    # A search is redacted too, so it still finds an id of which a part looks like a card number.
    return None if MASK in (text := Redactor().text(text)) else text
