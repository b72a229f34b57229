"""The attempt of a claimed job, in a worker's child or in a test."""

import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..backend import DeadLetterBackend
from ..client import results
from ..client.context import CurrentJob
from ..core import values
from ..core.compat import TaskContext, TaskResult, signals
from ..core.records import Claim, Ending, Failure, Outcome
from ..errors import Transient
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..policy.decoding import UNDECODED
from ..policy.definitions import define
from ..policy.names import find_task
from ..policy.options import for_one_run
from ..store import jobs
from . import endings, undecoded
from .endings import AttemptReport
from .failures import short_reason
from .job_log import Ring
from .journal import Journal
from .pipeline import HandlerCall, Pipeline

_FINAL = (Ending.SUCCEED, Ending.SKIP, Ending.DIE, Ending.CANCEL, Ending.CANCEL_UNSTARTED)


class Host:
    """The process around an attempt. This base class, for tests and tools, enforces nothing."""

    journal = Journal

    def allow(self, seconds: float) -> None:
        """Give the attempt this much time from now."""

    def new_ring(self) -> Ring:
        """Return empty memory for the attempt's log. A worker's can be read after a crash."""
        return Ring.private()

    def around_handler(self) -> AbstractContextManager[Any]:
        """Return a context that leaves the connections fit for use, whatever the handler did."""
        return nullcontext()


class Run(Pipeline):
    """A claimed job's attempt. Call `execute` or `after_loss`, record it, and call `announce`."""

    claim: Claim
    # What Django's signals and a task that takes a context are given.
    _task_result: "TaskResult[Any, Any] | None" = None
    # The limits of the running code, with which the outcome updates those at the gate.
    _limits: str | None = None

    def __init__(self, claim: Claim, host: Host) -> None:
        self.claim, self.task, self._host = claim, claim.task, host
        self._began = time.monotonic()

    def execute(self) -> Outcome:
        """Run the attempt and return its outcome."""
        if self.claim.cancel:
            return self.decide(endings.cancellation(self.claim.cancel, has_started=False))
        outcome = None
        try:
            with self._host.around_handler():
                report = self.perform()
        except BaseException as error:
            if self.foreseen and self.foreseen[0] is error:
                outcome = self.foreseen[1]
            else:
                report = self.report_error(error)
        outcome = outcome or self.decide(report)
        if self._limits is not None:
            outcome.limits = self._limits
        return outcome

    def after_loss(self, failure: Failure, seconds: float, log: str = "") -> Outcome:
        """Return the outcome of an attempt that crashed or timed out in another process."""
        if self.claim.cancel:
            report = endings.cancellation(self.claim.cancel, has_started=True, seconds=seconds)
        else:
            report = AttemptReport.of_loss(failure, seconds)
        report.log = log
        # A time-out is for the project's code. It must not end a wait for the database.
        lift_time_out = partial(self._host.allow, values.LONGEST)
        return endings.decide(report, self.claim, self.definition, lift_time_out)

    def has_news(self, outcome: Outcome) -> bool:
        """Return whether `announce` would tell anyone anything."""
        return bool(signals.task_finished.receivers) and outcome.ending in _FINAL

    def announce(self, outcome: Outcome) -> None:
        """Send task_finished. Call it outside any `except` block: receivers may log the error."""
        if self.has_news(outcome):
            jobs.load_large_parts(self.claim)
            result = self._task_result or results.of_claim(self.claim, *self.stored_arguments())
            results.finish(result, self.claim, outcome)
            signals.task_finished.send_robust(DeadLetterBackend, task_result=result)

    def load(self) -> HandlerCall | None:
        claim = self.claim
        task = find_task(claim.task)
        self.definition = definition = define(task)
        self._host.allow(for_one_run(definition.policy, claim.overrides).timeout)
        if claim.is_expired:
            raise Transient(
                "An outage or a 429 held it, and it was not run.", reason="held_too_long"
            )
        self._limits = definition.policy.limits if claim.limit_digest else None
        jobs.load_large_parts(claim)
        stored = Arguments.load(claim.payload or "", claim.secrets or "")
        if claim.version == UNDECODED:
            undecoded.store_decoded(claim, definition, stored)
            return None
        if task.takes_context or signals.task_started.receivers:
            self._task_result = results.of_claim(claim, stored)
        arguments = definition.prepare(stored, claim.version)
        self.journal = self._host.journal(lambda: claim, definition)
        args = arguments.args
        if task.takes_context and self._task_result:
            args = [TaskContext(task_result=self._task_result), *args]
        function = task.call if definition.is_async else task.func
        scheduled_at = results.moment(claim.scheduled_at)
        return HandlerCall(function, args, arguments.kwargs, scheduled_at, claim.metadata)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def new_ring(self) -> Ring:
        return self._host.new_ring()

    def on_start(self, job: CurrentJob) -> None:
        if self._task_result:
            signals.task_started.send_robust(DeadLetterBackend, task_result=self._task_result)

    def keep_result(self, report: AttemptReport) -> None:
        if self.returned is None or not self.journal:
            return
        try:
            report.result = self.journal.protect(encoding.dump(self.returned, encoding.RESULT))
        except Exception as error:
            # The work is done, so running it again would be the worse mistake.
            report.reason = short_reason(f"{encoding.NOT_KEPT}: {error}", self.redactor())
