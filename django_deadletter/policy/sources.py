"""
The other systems whose workers run jobs of ours: django-q2 and Celery.

A bridge subclasses `Source`, and its app registers one in `ready()`. Its messages then go through
`bridges.delivery`. A stream needs no `Source`, because our own worker runs what it parks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct


class Ticket(Struct, frozen=True, omit_defaults=True):
    """
    What ties a message to its job. `msgspec.to_builtins` makes it fit for a header.

    A message that carries none gets `Ticket(origin)`, from its id in its own system.
    """

    # The same in each delivery of a message, and in its retries and replays.
    origin: str
    # With more attempts than this the job has moved on, and the message is a duplicate.
    after: int | None = None
    # The outbox sent it, so it has the arguments from before any edit.
    is_sent: bool = False
    # It may not run without its row, even if the database is down.
    must_claim: bool = False


class Outgoing(Struct, frozen=True):
    """A job that the outbox hands to its source."""

    # The name that it has now, which after a rename is not the one in its message.
    task: str
    queue: str
    # The message has to carry it to the source's worker.
    ticket: Ticket
    # What `Message.seal` returned. Edits are applied on delivery, so it need not be decoded.
    message: dict[str, Any]
    # Failed attempts since it was last replayed. Above zero, it stands in for a lost retry.
    spent: int
    # The seconds that a person gave this run, which replace the message's own limit.
    timeout: float | None
    # Its arguments by name, redacted and cut short, for the source's logs.
    shown: dict[str, Any]


class Source(ABC):
    # In `Job.source`.
    name: str

    @abstractmethod
    def find(self, task: str) -> Callable[..., Any] | None:
        """The function behind a task's name, if this process has it. Web requests call this."""

    @abstractmethod
    def send(self, job: Outgoing) -> None:
        """Publish it, or raise. It is called in a thread of its own, so it may hang."""

    def write_spooled(self) -> None:  # noqa: B027
        """Write what its workers left on the broker while our database was down. It may hang."""


registered: dict[str, Source] = {}


def register(source: Source) -> None:
    registered[source.name] = source


def find(task: str) -> Callable[..., Any] | None:
    for source in registered.values():
        with suppress(Exception, SystemExit):  # It imports the project's code.
            if function := source.find(task):
                return function
    return None
