"""One attempt of a job, from its claim to its outcome. All of a task's own code runs from here."""

import os
import sys
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from django.db import Error

from ..backend import DeadLetterBackend
from ..client import context, middleware, results
from ..core import values
from ..core.compat import TaskContext, TaskResult, signals
from ..core.records import Claim, Ending, Failure, Outcome
from ..errors import ClaimLost, Skip
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor
from ..policy.classification import classify
from ..policy.decoding import UNDECODED
from ..policy.definitions import Definition, define, find_definition
from ..policy.names import find_task
from ..policy.options import Policy, for_one_run
from ..policy.retries import rule
from ..store import gate, jobs
from . import cancelling, undecoded
from .atomic import run_atomically
from .doubts import account_for_doubt
from .failures import describe, short_reason
from .journal import Journal

_FINAL = (Ending.SUCCEED, Ending.SKIP, Ending.DIE, Ending.CANCEL, Ending.CANCEL_UNSTARTED)


class Host:
    """The process around an attempt. This one, for tests and tools, enforces nothing."""

    journal = Journal

    def allow(self, seconds: float) -> None:
        """The attempt has this much time from now."""

    def around_handler(self) -> AbstractContextManager[Any]:
        """Leaves the connections fit for use, whatever the handler did to them."""
        return nullcontext()


class Run:
    """Call `execute` or `judge_loss`, pass the outcome on, and then call `announce`."""

    def __init__(self, claim: Claim, host: Host) -> None:
        self.claim = claim
        self.host = host
        self._began = time.monotonic()
        self._result: TaskResult[Any, Any] | None = None
        self._committed: Outcome | None = None
        self._foreseen: tuple[BaseException, Outcome] | None = None
        self._limits: str | None = None
        self._effects_secrets: Collection[str] = ()

    def execute(self) -> Outcome:
        if self.claim.cancel:
            return cancelling.ending_for(self.claim, started=False)
        try:
            with self.host.around_handler():
                outcome = self._attempt()
        except ClaimLost:
            return self._outcome(Ending.HAND_BACK)
        except BaseException as error:
            if self._committed:
                reason = f"after its commit: {type(error).__name__}: {error}"
                self._committed.reason = short_reason(reason, self._redactor())
                return self._committed
            outcome = self._failed(error)
        if self.claim.has_effects and not self._committed:
            return account_for_doubt(outcome, self.claim, find_definition(self.claim.task))
        return outcome

    def judge_loss(
        self,
        failure: Failure,
        seconds: float,
        ago: float = 0.0,
        definition: Definition | None = None,
    ) -> Outcome:
        """Apply the task's policy to an attempt whose process is gone."""
        if self.claim.cancel and not definition:
            return cancelling.ending_for(self.claim, started=True, seconds=seconds)
        definition = definition or find_definition(self.claim.task)
        outcome = rule(self._policy(definition), self.claim, failure, seconds, ago)
        self.host.allow(values.LONGEST)  # Only the database is left to wait for.
        return account_for_doubt(outcome, self.claim, definition)

    def has_news(self, outcome: Outcome) -> bool:
        """Whether `announce` would tell anyone anything."""
        return bool(signals.task_finished.receivers) and outcome.ending in _FINAL

    def announce(self, outcome: Outcome) -> None:
        """Outside any `except` block, because receivers may log the unscrubbed exception."""
        if self.has_news(outcome):
            jobs.load_large_parts(self.claim)
            result = self._result or results.of_claim(self.claim, self._stored_arguments())
            results.finish(result, self.claim, outcome)
            signals.task_finished.send_robust(DeadLetterBackend, task_result=result)

    def _attempt(self) -> Outcome:
        claim = self.claim
        task = find_task(claim.task)
        definition = define(task)
        self.host.allow(self._policy(definition).timeout)
        self._limits = definition.policy.limits if claim.limit_digest else None
        jobs.load_large_parts(claim)
        stored = Arguments.load(claim.payload or "", claim.secrets or "")
        if claim.version == UNDECODED:
            undecoded.store_decoded(claim, definition, stored)
            return self._outcome(Ending.HAND_BACK)
        if task.takes_context or signals.task_started.receivers:
            self._result = results.of_claim(claim, stored)
        arguments = definition.prepare(stored, claim.version)
        journal = self.host.journal(lambda: claim, definition)
        self._effects_secrets = journal.secrets
        journal.check_key()
        if claim.duplicate_of:
            return Outcome(
                claim.id,
                claim.token,
                Ending.DUPLICATE,
                reason=gate.DUPLICATE,
                original=claim.duplicate_of,
            )
        job = context.CurrentJob(
            id=str(claim.id),
            task=claim.task,
            attempt=claim.attempts,
            scheduled_at=results.moment(claim.scheduled_at),
            metadata=encoding.load(claim.metadata) if claim.metadata else {},
            checkpoint=encoding.load(claim.checkpoint) if claim.checkpoint else None,
            _store_checkpoint=lambda text: jobs.update_held(
                claim, checkpoint=journal.protect(text)
            ),
            _journal=journal,
            _is_final=self._is_final,
            _redactor=self._redactor,
        )
        if task.takes_context and self._result:
            first: Any = TaskContext(task_result=self._result)
            arguments = replace(arguments, args=[first, *arguments.args])
        handler = partial(
            self._call, task.call if definition.is_async else task.func, arguments, journal
        )
        if definition.policy.atomic:
            handler = partial(run_atomically, handler, self._commit)
        with context.running_as(job):
            if self._result:
                signals.task_started.send_robust(DeadLetterBackend, task_result=self._result)
            return middleware.wrap(job, handler)

    def _call(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        journal: Journal,
    ) -> Outcome:
        pid = os.getpid()
        try:
            with journal:
                returned = function(*arguments.args, **arguments.kwargs)
        finally:
            if os.getpid() != pid:  # A copy that the handler forked must not decide the job.
                os._exit(int(not isinstance(sys.exception(), SystemExit | None)))
        outcome = self._outcome(Ending.SUCCEED)
        outcome.key_use = journal.key_use()
        try:
            if returned is not None:
                outcome.result = journal.protect(encoding.dump(returned, encoding.RESULT))
        except Exception as error:
            # The work is done, so running it again would be the worse mistake.
            outcome.reason = short_reason(f"{encoding.NOT_KEPT}: {error}", self._redactor())
        return outcome

    def _commit(self, outcome: Outcome) -> None:
        outcome.is_recorded = True
        self._committed = outcome

    def _is_final(self, error: BaseException) -> bool:
        if self._committed or isinstance(error, ClaimLost):
            return False
        frames = error.__traceback__
        outcome = self._failed(error.with_traceback(middleware.frames_within(frames)))
        # Kept, so that the answer holds even if the retry window ends in the meantime.
        self._foreseen = error.with_traceback(frames), outcome
        if self.claim.has_effects:
            with suppress(Error):  # The handler may have left its connection broken.
                outcome = account_for_doubt(outcome, self.claim, find_definition(self.claim.task))
        return outcome.failure is not None and outcome.ending in _FINAL

    def _failed(self, error: BaseException) -> Outcome:
        if self._foreseen and self._foreseen[0] is error:
            return self._foreseen[1]
        policy = self._policy(find_definition(self.claim.task))
        known = classify(error, policy)
        if isinstance(known, Skip):
            return self._outcome(Ending.SKIP, reason=short_reason(known.reason, self._redactor()))
        failure = describe(self.claim.task, error, known, self._redactor())
        outcome = rule(policy, self.claim, failure, time.monotonic() - self._began)
        outcome.limits = self._limits
        return outcome

    def _policy(self, definition: Definition) -> Policy:
        return for_one_run(definition.policy, self.claim.overrides)

    def _stored_arguments(self) -> Arguments:
        return Arguments.load_what_can_be(self.claim.payload or "", self.claim.secrets or "")

    def _redactor(self) -> Redactor:
        # From the stored payload, because the handler may have changed the arguments it was given.
        own = find_definition(self.claim.task).redactor(self._stored_arguments())
        return Redactor.joined([own, Redactor(self._effects_secrets)])

    def _outcome(self, ending: Ending, *, result: str = "", reason: str = "") -> Outcome:
        seconds = time.monotonic() - self._began
        return Outcome(
            self.claim.id,
            self.claim.token,
            ending,
            result,
            reason,
            seconds=seconds,
            limits=self._limits,
        )
