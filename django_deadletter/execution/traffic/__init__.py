"""What leaves the process while an effect runs, and what that proves."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import hooks
from .evidence import Traffic, watched

__all__ = ["Traffic", "watch", "watched"]


@contextmanager
def watch() -> Iterator[Traffic]:
    """Observe the traffic of the code inside. It also counts for any watch around this one."""
    hooks.install()
    traffic = Traffic(outer=watched.get())
    token = watched.set(traffic)
    try:
        yield traffic
    except BaseException as error:
        traffic.label(error)
        raise
    finally:
        watched.reset(token)
