"""
The stages of an attempt. All of a task's own code runs from here.

    load -> check_key -> call -> report_error -> decide

`run.Run` is the pipeline of a worker or a test, `dry_run.DryRun` that of a replay's preview, and
`bridges.delivery.Delivery` that of another queue's process.
"""

import os
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from django.db import Error, transaction
from msgspec import Struct
from msgspec.structs import replace

from ..client import context, middleware
from ..core.records import Claim, Ending, Failure, Outcome
from ..errors import Category, ClaimLost, JobError, Skip, WorkerLost
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor
from ..policy.classification import cause_chain, classify, stated_by_project
from ..policy.definitions import Definition, find_definition
from ..store import db, gate, jobs, writable
from ..store.connections import shared
from . import endings
from .atomic import run_atomically
from .endings import AttemptReport
from .failures import describe, describe_without_text, is_out_of_memory, short_reason
from .job_log import JobLog, Ring
from .journal import Journal, Suspended
from .log_capture import capture_logs
from .progress import ProgressWriter


class HandlerCall(Struct):
    """The handler with its arguments, and what `current_job()` tells it besides the claim."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    scheduled_at: datetime
    metadata: str | None


class Pipeline(ABC):
    """One attempt. A subclass says where the handler and the claim come from."""

    task: str
    # `load` sets it, once the task's definition is known.
    journal: Journal | None = None
    # Whether the project's middleware runs around the handler.
    uses_middleware = True
    # Whether what the handler logs is captured.
    has_log = True
    # It is made for the first line, because most jobs log nothing.
    _log: JobLog | None = None
    # So is this for the first `set_progress`.
    _progress: ProgressWriter | None = None
    _has_returned = False
    # What the handler returned.
    returned: Any = None
    # The success of an atomic job, once it has committed with the handler's writes.
    committed: AttemptReport | None = None
    # An error that a middleware has asked about, and the outcome that it was told.
    foreseen: tuple[BaseException, Outcome] | None = None

    def perform(self) -> AttemptReport:
        """Run the stages up to the handler's end. Pass what this raises to `report_error`."""
        handler = self.load()
        if handler is None:
            return AttemptReport(Ending.HAND_BACK, self.seconds)
        return self.check_key() or self.call(handler)

    # The stages

    @abstractmethod
    def load(self) -> HandlerCall | None:
        """Find the handler and prepare its arguments, or return None to queue the job again."""

    def check_key(self) -> AttemptReport | None:
        """Report a duplicate, or raise `KeyConflict` if the key was used with other arguments."""
        assert self.journal
        self.journal.check_key()
        if original := self.held().duplicate_of:
            return AttemptReport(Ending.DUPLICATE, reason=gate.DUPLICATE, original=original)
        return None

    def call(self, handler: HandlerCall) -> AttemptReport:
        """Call the handler as the current job, inside the middleware and its own transaction."""
        if self.has_log:
            capture_logs()
        job = self._current_job(handler)
        work = partial(self._call_atomically if self.is_atomic else self._call, handler)
        try:
            with context.running_as(job):
                self.on_start(job)
                return middleware.wrap(job, work) if self.uses_middleware else work()
        finally:
            self._has_returned = True
            if self._progress:
                self._progress.close()
            if self._log:
                self._log.close()

    def report_error(self, error: BaseException, known: JobError | None = None) -> AttemptReport:
        """Classify and describe what an earlier stage raised. `known` overrules its category."""
        if isinstance(error, ClaimLost):
            return AttemptReport(Ending.HAND_BACK, self.seconds)
        if self.committed:
            reason = f"after its commit: {type(error).__name__}: {error}"
            return replace(self.committed, reason=self._scrubbed(reason))
        known = known or self._classify(error)
        if isinstance(known, Skip):
            reason = self._scrubbed(known.reason)
            return self._completed(AttemptReport(Ending.SKIP, self.seconds, reason))
        if refusal := self._outage_behind(error, known):
            return AttemptReport(Ending.HAND_BACK, self.seconds, refusal.value)
        failure = self._describe(error, known)
        return self._completed(AttemptReport(Ending.RETRY, self.seconds, failure=failure))

    def decide(self, report: AttemptReport) -> Outcome:
        """Turn a report into the job's next state."""
        return endings.decide(report, self.held(), self.definition)

    # What a subclass provides

    # The job's claim. A bridge has none until it needs the job's row.
    claim: Claim | None

    def held(self) -> Claim:
        """Return the claim, for a stage that cannot do without one."""
        assert self.claim
        return self.claim

    @property
    @abstractmethod
    def seconds(self) -> float:
        """How long the attempt has taken so far."""

    @cached_property
    def definition(self) -> Definition:
        """The task's definition. If the task cannot be loaded, it comes from the settings."""
        return find_definition(self.task)

    @property
    def is_atomic(self) -> bool:
        return self.definition.policy.atomic

    def new_ring(self) -> Ring:
        """Return empty memory for the attempt's log."""
        return Ring.private()

    def on_start(self, job: context.CurrentJob) -> None:  # noqa: B027
        """Called as the current job, just before the middleware."""

    def keep_result(self, report: AttemptReport) -> None:  # noqa: B027
        """Add what the handler returned to the report of its success, if results are stored."""

    def store_checkpoint(self, text: str) -> None:
        assert self.journal
        claim = shared.patiently(self.held, only_if_refused=True)
        store = partial(jobs.update_held, claim, checkpoint=self.journal.protect(text))
        if db.in_transaction():  # The checkpoint commits with the handler's writes.
            store()
        else:
            shared.patiently(shared.borrow()(store), only_if_refused=True)

    def set_progress(self, done: Any, total: Any, note: Any) -> None:
        if not (writer := self._progress):
            if not self.claim:
                return
            # Of several threads, the first one's writer is used.
            writer = vars(self).setdefault("_progress", ProgressWriter(self.claim, self.redactor))
        # This is read last, so `call` either finds the writer and closes it, or has ended before.
        if not self._has_returned:
            writer.set(done, total, note)

    def stored_arguments(self) -> list[Arguments]:
        """Return the arguments as they were stored, because the handler may change its own."""
        if claim := self.claim:
            return [Arguments.load_what_can_be(claim.payload or "", claim.secrets or "")]
        return []

    def redactor(self) -> Redactor:
        """Return a redactor for the secrets in the job's arguments and in its effects' results."""
        of_effects = Redactor(self.journal.secrets if self.journal else ())
        of_arguments = map(self.definition.redactor, self.stored_arguments())
        return Redactor.joined([*of_arguments, of_effects])

    # The parts of `report_error`

    def _classify(self, error: BaseException) -> JobError:
        policy = self.definition.policy
        if not is_out_of_memory(error):
            return classify(error, policy)
        for link in cause_chain(error):  # Their variables hold what filled the memory.
            traceback.clear_frames(link.__traceback__)
        # It counts as if the system had killed the process, because a new one may have room.
        return stated_by_project(error, policy) or WorkerLost()

    def _describe(self, error: BaseException, known: JobError) -> Failure:
        if not is_out_of_memory(error):
            with suppress(MemoryError):
                return describe(self.task, error, known, self.redactor())
        return describe_without_text(self.task, error, known)

    def _scrubbed(self, reason: str) -> str:
        try:
            return short_reason(reason, self.redactor())
        except MemoryError:
            return "reason not kept: memory ran out"

    def _outage_behind(self, error: BaseException, known: JobError) -> db.Refusal | None:
        """Return the refusal, if the attempt failed only because the database took no writes."""
        # A broker counts its own attempts, and a project may have given the error a category.
        is_brokered = self.claim.is_brokered if self.claim else not self.uses_middleware
        if is_brokered or known.category not in (Category.TRANSIENT, Category.UNEXPECTED):
            return None
        # One member that a retry cannot help would have given the group its category.
        while isinstance(error, BaseExceptionGroup) and known.category == Category.TRANSIENT:
            error = error.exceptions[0]
        chain = list(cause_chain(error))
        refusal = next(filter(None, map(db.refusal_in, chain)), None)
        return refusal if refusal and writable.is_to_blame(chain) else None

    # The parts of `call`

    def _current_job(self, handler: HandlerCall) -> context.CurrentJob:
        claim = self.claim
        return context.CurrentJob(
            id=str(claim.id) if claim else None,
            task=self.task,
            attempt=claim.attempts if claim else 1,
            scheduled_at=handler.scheduled_at,
            metadata=encoding.load(handler.metadata) if handler.metadata else {},
            checkpoint=encoding.load(claim.checkpoint) if claim and claim.checkpoint else None,
            _store_checkpoint=self.store_checkpoint,
            _set_progress=self.set_progress,
            _journal=self.journal,
            _is_final=self._is_final,
            _redactor=self.redactor,
            _log=self._add_line if self.has_log else None,
        )

    def _call(self, handler: HandlerCall) -> AttemptReport:
        assert self.journal
        pid = os.getpid()
        try:
            with self.journal:
                self.returned = handler.function(*handler.args, **handler.kwargs)
        except Suspended as waits:
            report = AttemptReport(Ending.WAIT, self.seconds, entry=waits.entry)
            return self._completed(replace(report, has_no_doubt=self.journal.has_no_doubt))
        finally:
            if os.getpid() != pid:  # A copy that the handler forked must not decide the job.
                os._exit(int(not isinstance(sys.exception(), SystemExit | None)))
        report = AttemptReport(Ending.SUCCEED, self.seconds, has_no_doubt=self.journal.has_no_doubt)
        if self.claim:
            report.key_use = self.journal.key_use()
        try:
            self.keep_result(report)
        except MemoryError:  # The work is done, so it must not fail for its result.
            report.reason = f"{encoding.NOT_KEPT}: memory ran out"
        return self._completed(report)

    def _add_line(self, created: float, level: str, logger: str, message: str) -> None:
        assert self.journal
        if os.getpid() != self.journal.pid:  # A forked copy may outlive the attempt.
            return
        if not (log := self._log):
            # Of several threads, the first one's log is used.
            log = vars(self).setdefault("_log", JobLog(self.new_ring, self.redactor))
            self.journal.on_new_secrets = log.mask_new_secrets
        # This is read last, so `call` either finds the log and closes it, or has ended before.
        if not self._has_returned:
            log.add(created, level, logger, message)

    def _completed(self, report: AttemptReport) -> AttemptReport:
        """Add to a report the effects that are done, and the log if it may be stored."""
        if self.journal and self.journal.done:
            report.done_effects = tuple(self.journal.done)
        if self._log and self._log.ring:
            # An effect in doubt can fail any attempt.
            may_have_doubt = self.claim and self.claim.has_effects and not report.has_no_doubt
            if report.failure or may_have_doubt or self.definition.policy.keep_log:
                try:
                    report.log = self._log.ring.to_store(self.redactor())
                except MemoryError:  # The job's secrets were masked as each line was added.
                    report.log = self._log.ring.to_store(Redactor())
        return report

    def _call_atomically(self, handler: HandlerCall) -> AttemptReport:
        if not (claim := self.claim):
            with transaction.atomic():
                return self._call(handler)
        reports = []

        def succeed() -> Outcome:
            reports.append(self._call(handler))
            if self._progress:
                self._progress.before_commit()
            outcome = reports[0].as_outcome(claim)
            outcome.log = reports[0].log if self.definition.policy.keep_log else ""
            outcome.limits = self.definition.policy.limits if claim.limit_digest else None
            return outcome

        def note_commit() -> None:
            # The supervisor claims ahead by these seconds, so they include the commit.
            self.committed = replace(reports[0], is_recorded=True, seconds=self.seconds)

        run_atomically(claim, succeed, note_commit)
        assert self.committed
        return self.committed

    def _is_final(self, error: BaseException) -> bool:
        """Answer `current_job().is_final(error)` with the same stages that will end the attempt."""
        if self.committed or isinstance(error, ClaimLost):
            return False
        frames, claim = error.__traceback__, self.held()
        report = self.report_error(error.with_traceback(middleware.frames_within(frames)))
        error.with_traceback(frames)
        try:
            outcome = self.decide(report)
            if outcome.ending is not Ending.RETRY:
                with shared.borrow():
                    gate.hold_during_outages([outcome])
            # The outcome is kept, so the answer holds even if the retry window ends meanwhile.
            self.foreseen = error, outcome
        except Error:  # The handler has broken its connection, so its effects cannot be read yet.
            outcome = endings.decide(report, replace(claim, has_effects=False), self.definition)
        return outcome.failure is not None and outcome.ending in (Ending.DIE, Ending.SKIP)
