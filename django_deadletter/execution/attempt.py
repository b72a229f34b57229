"""One attempt of a job, from its claim to its outcome. All of a task's own code runs from here."""

import time
from functools import partial
from typing import Any

from .. import context, middleware, payloads, results
from ..backend import DeadLetterBackend
from ..compat import Task, TaskContext, TaskResult, signals
from ..errors import ClaimLost, InvalidInput, Skip
from ..policy.classification import classify
from ..policy.definitions import Definition, define, find_definition, find_task
from ..policy.retries import rule
from ..records import Claim, Ending, Failure, Outcome
from ..redaction import Redactor
from ..store import jobs
from .failures import describe, short_reason

_FINAL = (Ending.SUCCEED, Ending.SKIP, Ending.DIE)


class Host:
    """The process around an attempt. This one, for tests and tools, enforces nothing."""

    def allow(self, seconds: float) -> None:
        """The attempt has this much time from now."""

    def check_connections(self) -> None:
        """Raise if the handler left a transaction open."""


class Run:
    """Call `execute` or `judge_loss`, pass the outcome on, and then call `announce`."""

    def __init__(self, claim: Claim, host: Host) -> None:
        self.claim = claim
        self.host = host
        self._began = time.monotonic()
        self._result: TaskResult[Any, Any] | None = None

    def execute(self) -> Outcome:
        try:
            returned = self._call_handler()
        except ClaimLost:
            return self._outcome(Ending.HAND_BACK)
        except BaseException as error:
            return self._failed(error)
        try:
            text = "" if returned is None else payloads.dump(returned, "The result")
        except Exception as error:
            # The work is done, so running it again would be the worse mistake.
            reason = short_reason(f"result not kept: {error}", self._redactor())
            return self._outcome(Ending.SUCCEED, reason=reason)
        return self._outcome(Ending.SUCCEED, result=text)

    def judge_loss(self, failure: Failure, seconds: float, ago: float = 0.0) -> Outcome:
        """Apply the task's policy to an attempt whose process is gone."""
        return rule(find_definition(self.claim.task).policy, self.claim, failure, seconds, ago)

    def announce(self, outcome: Outcome) -> None:
        """Outside any `except` block: Django's own receiver would log the unscrubbed exception."""
        if outcome.ending in _FINAL:
            result = self._task_result()
            results.finish(result, self.claim, outcome)
            signals.task_finished.send_robust(DeadLetterBackend, task_result=result)

    def _call_handler(self) -> Any:
        claim = self.claim
        task = find_task(claim.task)
        definition = define(task)
        self.host.allow(definition.policy.timeout)
        result = self._task_result()
        args, kwargs = payloads.load_arguments(claim.payload or "")
        _check_fit(definition, args, kwargs)
        job = context.CurrentJob(
            id=result.id,
            task=claim.task,
            attempt=claim.attempts,
            scheduled_at=results.moment(claim.scheduled_at),
            metadata=payloads.load(claim.metadata or "") or {},
            checkpoint=payloads.load(claim.checkpoint or ""),
            _store_checkpoint=partial(jobs.save_checkpoint, claim),
        )
        if task.takes_context:
            args.insert(0, TaskContext(task_result=result))
        outer = context.running.set(job)
        try:
            signals.task_started.send_robust(DeadLetterBackend, task_result=result)
            returned = middleware.wrap(job, partial(_call, task, args, kwargs))
        finally:
            context.running.reset(outer)
        self.host.check_connections()
        return returned

    def _task_result(self) -> "TaskResult[Any, Any]":
        if self._result is None:
            jobs.load_large_parts(self.claim)
            self._result = results.of_claim(self.claim)
        return self._result

    def _failed(self, error: BaseException) -> Outcome:
        policy = find_definition(self.claim.task).policy
        known = classify(error, policy)
        if isinstance(known, Skip):
            return self._outcome(Ending.SKIP, reason=short_reason(known.reason, self._redactor()))
        failure = describe(self.claim.task, error, known, self._redactor())
        return rule(policy, self.claim, failure, time.monotonic() - self._began)

    def _redactor(self) -> Redactor:
        # From the stored payload, because the handler may have changed the arguments it was given.
        definition = find_definition(self.claim.task)
        try:
            arguments = definition.by_name(*payloads.load_arguments(self.claim.payload or ""))
        except (LookupError, TypeError, ValueError):
            arguments = {}
        return definition.redactor(arguments)

    def _outcome(self, ending: Ending, *, result: str = "", reason: str = "") -> Outcome:
        seconds = time.monotonic() - self._began
        return Outcome(self.claim.id, self.claim.token, ending, result, reason, seconds=seconds)


def _call(task: "Task[Any, Any]", args: list[Any], kwargs: dict[str, Any]) -> Any:
    return task.call(*args, **kwargs)


def _check_fit(definition: Definition, args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        definition.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidInput(f"{definition.name}: {error}", reason="arguments_do_not_fit") from None
