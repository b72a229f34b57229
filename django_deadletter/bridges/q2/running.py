"""Runs one package in a cluster's worker: claims its job, calls it, and records how it ended."""

import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from typing import Any

from django_q.conf import Conf
from django_q.exceptions import TimeoutException

from ...core.conf import config
from ...core.timings import timings
from ...errors import RETRYABLE, ClaimLost, JobError, Timeout, UnknownTask
from ...policy import retries
from ...policy.sources import Ticket
from .. import faults
from ..delivery import Delivery, Start
from . import packages
from .packages import SENT, Package

# This note on an error ends up in django-q2's `Failure`, which `import-q2` then leaves alone.
NOTE = "django-deadletter has this as job"


class NamedCall(str):
    """Replaces a package's function. It is also that function's name, for django-q2's logs."""

    run: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)


class PackageRun:
    """
    One delivery of a package.

    `on_return` is called when the task's own code is over, and `on_end` when that is recorded.
    """

    def __init__(
        self,
        package: Package,
        broker: Any,
        on_return: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._broker, self._on_return, self._on_end = broker, on_return, on_end
        self._missing: UnknownTask | None = None
        sent = package.get(SENT)
        try:
            self.package = packages.open_sent(package) if sent else dict(package)
            packages.flatten(self.package)
            name = packages.name_of(self.package["func"])
        except UnknownTask as error:
            self.package, self._missing, name = package, error, package[SENT]["task"]
        ticket = Ticket(**sent["ticket"]) if sent else Ticket(str(package["id"]))
        # Redis has no acknowledgements, and never delivers a message again.
        can_redeliver = package["ack_id"] is not None
        limit = (Conf.MAX_ATTEMPTS or config().Q2_MAX_DELIVERIES) if can_redeliver else 1
        message = packages.message_of(self.package, name, ticket, package["cluster"], limit)
        self.delivery = Delivery(message)

    def begin(self) -> bool:
        """Return whether to run the package. Each gets a row, or a kill would leave no trace."""
        start = self.delivery.begin(make=True)
        if start is Start.DROP:
            self._acknowledge()
        if start is not Start.RUN:
            return False
        package = self.package
        if not self._missing:
            with suppress(Exception):  # The call raises the same error, and records it.
                args, package["kwargs"] = self.delivery.arguments()
                package["args"] = tuple(args)
        self._given, call = package["func"], NamedCall(self.delivery.message.definition.name)
        try:
            self._function = self._given if callable(self._given) else packages.locate(call)
            update_wrapper(call, self._function, updated=())
        except UnknownTask as error:
            self._missing = self._missing or error
        call.run, package["func"] = self._run, call
        return True

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def work(*_: Any, **__: Any) -> Any:
            # Use django-q2's arguments, because a `pre_execute` receiver may have changed them.
            return _picklable(self._function(*args, **kwargs))

        self.package["func"] = self._given
        try:
            try:
                if self._missing:
                    raise self._missing
                result = self.delivery.run(work)
            finally:
                signal.alarm(0)  # The task's time-out must not strike while we record.
                self._on_return()
        except BaseException as error:
            with faults.contained(f"The failure of {self.package['name']} could not be handled"):
                self._fail(error)
            if isinstance(error, ClaimLost):  # django-q2's worker would die of it.
                raise RuntimeError(str(error)) from None
            raise
        else:
            self.delivery.succeed()
            return result
        finally:
            self._on_end()

    def _fail(self, error: BaseException) -> None:
        # django-q2 would start the rest of a chain after each failure, and again after a replay.
        self.package.pop("chain", None)
        claim, is_sent = self.delivery.claim, self.delivery.message.ticket.is_sent
        earlier_failures = retries.spent(claim.budget) if claim else 0
        is_final = (
            earlier_failures + 1 >= self.delivery.message.deliveries
            or (self.package.get("ack_failure") and isinstance(error, Exception | TimeoutException))
            or (isinstance(error, JobError) and error.category not in RETRYABLE)
        )
        # A ticket is good for one attempt, so the outbox retries what it sent, at the same pace.
        retry_in = Conf.RETRY - (timings().message_lost if is_sent else 0)
        known = Timeout(str(error)) if isinstance(error, TimeoutException) else None
        self.delivery.fail(error, None if is_final else retry_in, known)
        if claim := self.delivery.claim:
            error.add_note(f"{NOTE} {claim.id}.")
        if not self.delivery.is_kept:
            # Only the broker has this failure, so the monitor must not acknowledge it either.
            self.package["ack_id"] = None
        elif is_final or is_sent:
            self._acknowledge()

    def _acknowledge(self) -> None:
        with faults.contained(f"{self.package['name']} could not be acknowledged"):
            if (ack_id := self.package.pop("ack_id", None)) is not None:
                self._broker.acknowledge(ack_id)


def _picklable(result: Any) -> Any:
    """Raise for a result that cannot be pickled, which would make the task run again and again."""
    try:
        pickle.dumps(result)
    except Exception as error:
        problem = f"It ran to its end, but its result cannot be pickled: {error}"
        raise JobError(problem, reason="result_cannot_be_pickled") from error
    return result
