"""Provoke a real error, and see how it is recognised."""

import socketserver
import threading
from contextlib import contextmanager

import pytest

from django_deadletter import effect
from django_deadletter.models import Effect
from django_deadletter.policy.recognise import recognise
from tests.support import inline
from tests.testapp import tasks


def verdict(error):
    known = recognise(error)
    return known and (known.category, known.reason, known.performed)


def state_after(function):
    """The state of an effect that calls `function`, after one attempt of its job."""
    tasks.script[:] = [lambda: effect("outer", lambda key: function())]
    tasks.scripted.enqueue()
    inline.run_once()
    return Effect.objects.get(name="outer").state


def raised(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return caught.value


@contextmanager
def serving(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail
