"""What leaves the process while an effect runs, and what that proves."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..policy.classification import certainly_not_performed
from ..policy.options import Policy


class Traffic:
    """The requests of one call of an effect's function."""

    # What a person should know about a call that returned, such as refused recipients.
    note = ""

    def proves_not_performed(self, error: BaseException, policy: Policy) -> bool:
        return certainly_not_performed(error, policy)

    def raise_for_result(self, result: object) -> None:
        """Raise the error that a returned response stands for."""


watched: ContextVar[Traffic | None] = ContextVar("django_deadletter.watched", default=None)


@contextmanager
def watch() -> Iterator[Traffic]:
    outer = watched.set(traffic := Traffic())
    try:
        yield traffic
    finally:
        watched.reset(outer)
