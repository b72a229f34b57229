"""Provoke a real error, and see how it is recognised."""

import socketserver
import threading
from contextlib import contextmanager

import pytest

from django_deadletter.policy.recognise import recognise


def verdict(error):
    known = recognise(error)
    return known and (known.category, known.reason, known.performed)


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
