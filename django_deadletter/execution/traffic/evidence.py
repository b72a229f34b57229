"""The record of one effect's traffic, and the rule that says when it was not performed."""

import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cached_property
from smtplib import SMTPException
from typing import Protocol
from uuid import uuid4
from weakref import WeakSet

from ... import errors
from ...policy.classification import cause_chain, classify, stated_by_project
from ...policy.options import Policy
from ...policy.recognise import (
    cause_of,
    is_raised_by_its_library,
    read_response,
    recognise,
    recognise_status,
    unwrap,
)

# Seconds for which tasks and futures that outlive a failed function may still finish.
_WAIT_FOR_WORK = 0.5
_MOST_RECIPIENTS = 100
_LABEL = "_deadletter_watch"
_REFUSED = {
    errors.Category.INVALID_INPUT,
    errors.Category.NOT_FOUND,
    errors.Category.THROTTLED,
    errors.Category.UNAUTHORIZED,
}


class Work(Protocol):
    """An asyncio task or a future."""

    def done(self) -> bool: ...


class Traffic:
    """The traffic of one call of an effect's function. Any thread may report to it."""

    def __init__(self, outer: "Traffic | None" = None) -> None:
        self._outer = outer
        # Re-entrant, because a finaliser or a signal handler may write to a socket at any time.
        self._lock: threading.RLock = outer._lock if outer else threading.RLock()
        self._saw_network = False
        # How many requests, connections and programs may have done something.
        self._doubts = 0
        # How many of those were HTTP requests that got an error which is no refusal.
        self._failures = 0
        # The file descriptors of new connections whose use has not been seen yet.
        self._unexplained: set[int] = set()
        # Such as "http_429" and "smtp_450", which are also the reasons of recognised errors.
        self._answers: set[str] = set()
        self._recipients: dict[str, str] = {}
        self._work: WeakSet[Work] = WeakSet()
        self._inner_failures: set[str] = set()

    # What the hooks report.

    def used_network(self, doubts: int = 0) -> None:
        with self._lock:
            for traffic in self._and_outer():
                traffic._saw_network = True
                traffic._doubts += doubts

    def sent(self) -> None:
        """Count something that may have been performed, until `refused` says otherwise."""
        self.used_network(+1)

    def refused(self) -> None:
        self.used_network(-1)

    def failed(self) -> None:
        with self._lock:
            for traffic in self._and_outer():
                traffic._failures += 1

    def answered(self, answer: str) -> None:
        for traffic in self._and_outer():
            traffic._answers.add(answer)

    def connecting(self, descriptor: int) -> None:
        """Count a new connection as a doubt, because code that we cannot see may write to it."""
        with self._lock:
            self._unexplained.add(descriptor)
            self.sent()

    def explain(self, descriptor: int) -> None:
        """Drop a new connection's doubt, because it failed or because its writes are seen."""
        with self._lock:
            if descriptor in self._unexplained:
                self._unexplained.remove(descriptor)
                self.refused()

    def recipient_refused(self, address: str, why: str) -> None:
        with self._lock:
            for traffic in self._and_outer():
                if len(traffic._recipients) < _MOST_RECIPIENTS:
                    traffic._recipients[address] = why

    def started(self, work: Work) -> None:
        with self._lock:
            for traffic in self._and_outer():
                traffic._work.add(work)

    @cached_property
    def _id(self) -> str:
        return uuid4().hex

    def label(self, error: BaseException) -> None:
        """Tell the watches around this one that `error` is about this effect, and not theirs."""
        if self._outer:
            vars(error)[_LABEL] = self._id
            for traffic in self._outer._and_outer():
                traffic._inner_failures.add(self._id)

    def _and_outer(self) -> Iterator["Traffic"]:
        traffic: Traffic | None = self
        while traffic:
            yield traffic
            traffic = traffic._outer

    # What the journal asks.

    @property
    def note(self) -> str:
        """What a person should know about a call that returned, such as refused recipients."""
        with self._lock:
            refused = [f"{address} ({why})" for address, why in self._recipients.items()]
        if self.was_all_refused and not refused:
            return f"every request was refused: {', '.join(sorted(self._answers))}"
        return f"recipients refused: {', '.join(refused)}" if refused else ""

    @property
    def may_have_acted(self) -> bool:
        """Whether something was sent that was not refused."""
        return bool(self._doubts)

    @property
    def was_all_refused(self) -> bool:
        """Whether the function was answered, and only with refusals."""
        return bool(self._answers) and not self._doubts

    def raise_for_result(self, result: object) -> None:
        """Raise the error that a returned response stands for, also from a list of responses."""
        try:
            for item in result if isinstance(result, list | tuple) else [result]:
                self._raise_for_response(item)
            self._raise_for_unread_status(result)
        except Exception as error:
            self.label(error)
            raise

    def _raise_for_response(self, item: object) -> None:
        status, headers = read_response(item)
        if (error := recognise_status(status, headers)) is None:
            return
        # The client's own error is the one that the handler and its `classify` know.
        if raise_for_status := getattr(item, "raise_for_status", None):
            raise_for_status()
        elif error.reason not in self._answers:
            return  # This is data that describes a response, such as a webhook's delivery.
        raise type(error)(
            f"The effect returned a response with status {status}.",
            reason=error.reason,
            retry_after=error.retry_after,
        )

    def _raise_for_unread_status(self, result: object) -> None:
        """
        Raise if every request got an error that passes, as in `return post(...).json()` on a 503.

        A result that has the status shows that the function has read it. A 404 or a 402 may be
        the answer that the handler wants, so those are left to it.
        """
        if not self._answers or self._doubts != self._failures or self._inner_failures:
            return
        statuses = [
            int(answer.removeprefix("http_")) for answer in self._answers if "http" in answer
        ]
        found = [recognise_status(status, None) for status in statuses]
        if not found or not all(error and error.category in errors.RETRYABLE for error in found):
            return
        members = [*result.values()] if isinstance(result, dict) else result
        values = members if isinstance(members, list | tuple) else [members]
        if not any(type(value) is int and value in statuses for value in values):
            error = recognise_status(status := max(statuses), None)
            assert error
            raise type(error)(
                f"The effect's function returned, although its request got status {status}.",
                reason=error.reason,
            )

    def proves_not_performed(self, error: BaseException, policy: Policy) -> bool:
        """
        Return whether the effect certainly did not happen.

        Either the project says so, or every request was refused and `error` reports a refusal.
        The error has to agree, because it may come from a client whose traffic cannot be seen.
        """
        for link in cause_chain(error):
            if self._is_from_inner_effect(link):
                break
            stated = stated_by_project(link, policy)
            if stated is not None and stated.performed is not None:
                return not stated.performed
            if stated is not link:
                break  # Another wrapper may stand for several tries.
        return self._reports_refusal(error, policy) and self._all_was_refused()

    def _is_from_inner_effect(self, error: BaseException) -> bool:
        return vars(error).get(_LABEL) in self._inner_failures

    def _reports_refusal(self, error: BaseException, policy: Policy) -> bool:
        chain = _explanations(error)
        for depth, link in enumerate(chain):
            if isinstance(link, BaseExceptionGroup):
                return all(self._reports_refusal(member, policy) for member in link.exceptions)
            if isinstance(link, SMTPException):
                return self._saw_network
            if (known := recognise(link)) is None:
                continue
            if known.performed is not False:
                return False
            if known.reason.startswith("http_"):
                return known.reason in self._answers
            if isinstance(known, errors.Transient) and is_raised_by_its_library(link):
                return self._saw_network  # It is no mock's, although it may have no errno.
            return self._saw_network or self._was_made_by_code(chain[: depth + 1])
        # The project's code read a refusal, and raised an error of its own for it.
        is_ours = isinstance(chain[-1], errors.Transient | errors.Skip)
        return bool(self._answers) and (is_ours or classify(error, policy).category in _REFUSED)

    def _was_made_by_code(self, chain: list[BaseException]) -> bool:
        """
        Whether a failure to connect, of which nothing was seen, was raised by a mock or the like.

        One with an errno came from the system, so its client works out of our sight.
        """
        *wrappers, failure = chain
        return (
            all(isinstance(wrapper, errors.JobError) for wrapper in wrappers)
            and not any(map(self._is_from_inner_effect, chain))
            and not any(getattr(link, "errno", None) for link in unwrap(failure))
        )

    def _all_was_refused(self) -> bool:
        """Return whether every request was refused, once a failed `gather`'s others have ended."""
        deadline = time.monotonic() + _WAIT_FOR_WORK
        while True:
            with self._lock:
                if all(work.done() for work in self._work):
                    return self._doubts == 0
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)


def _explanations(error: BaseException) -> list[BaseException]:
    """Return an error's causes. For one of our errors, the error being handled counts as one."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and all(link is not earlier for earlier in chain):
        chain.append(link)
        handled = link.__context__ if isinstance(link, errors.JobError) else None
        link = cause_of(link) or handled
    return chain


watched: ContextVar[Traffic | None] = ContextVar("django_deadletter.watched", default=None)
