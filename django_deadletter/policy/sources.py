"""
The interface to other systems whose workers run our jobs: django-q2 and Celery.

A bridge subclasses `Source`, and its app registers one in `ready()`. Its messages then go through
`bridges.delivery`. A stream needs no `Source`, because our own worker runs its failed messages.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct


class Ticket(Struct, frozen=True, omit_defaults=True):
    """
    The link from a message to its job. `msgspec.to_builtins` turns it into a header's value.

    A message that carries no ticket gets `Ticket(origin)`, from its id in its own system.
    """

    # This id is the same in each delivery of a message, and in its retries and replays.
    origin: str
    # If the job has had more attempts than this, the message is a duplicate.
    after: int | None = None
    # The outbox sent the message, so it has the arguments from before any edit.
    is_sent: bool = False
    # The message may not run without claiming its job, even if the database is down.
    must_claim: bool = False


class Outgoing(Struct, frozen=True):
    """A job that the outbox hands to its source."""

    # The task's current name, which after a rename differs from the one in the message.
    task: str
    queue: str
    # The message has to carry the ticket to the source's worker.
    ticket: Ticket
    # What `Message.seal` returned. Edits are applied on delivery, so it need not be decoded.
    message: dict[str, Any]
    # Failed attempts since the last replay. If there are any, the message replaces a lost retry.
    spent: int
    # The seconds that a person gave this run, which replace the message's own limit.
    timeout: float | None
    # The arguments by name, redacted and cut short, for the source's logs.
    shown: dict[str, Any]


class Source(ABC):
    """Another system that runs jobs, as the outbox and the task look-up see it."""

    # The value that is stored in `Job.source`.
    name: str

    @abstractmethod
    def find(self, task: str) -> Callable[..., Any] | None:
        """Return the function for a task's name, if this process has it. Web requests call this."""

    @abstractmethod
    def send(self, job: Outgoing) -> None:
        """Publish a job's message, or raise. It runs in a thread of its own, so it may hang."""

    def write_spooled(self) -> None:  # noqa: B027
        """
        Store the outcomes that workers left on the broker while our database was down.

        It may hang.
        """


registered: dict[str, Source] = {}


def register(source: Source) -> None:
    registered[source.name] = source


def find(task: str) -> Callable[..., Any] | None:
    for source in registered.values():
        with suppress(Exception, SystemExit):  # It imports the project's code.
            if function := source.find(task):
                return function
    return None
