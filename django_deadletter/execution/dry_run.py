"""A dry run: the stages of an attempt, with the task's `precheck` in place of its handler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import iscoroutinefunction
from typing import Any, NoReturn

from asgiref.sync import async_to_sync
from django.db import DEFAULT_DB_ALIAS, transaction

from ..core.records import Claim, Ending, Failure
from ..errors import InvalidInput
from ..models import Effect, Job
from ..models.base import database
from ..payloads.arguments import Arguments
from ..payloads.envelopes import Envelope
from ..policy.classification import classify
from ..policy.definitions import load_definition
from ..store import claims, journals
from . import renames
from .endings import AttemptReport
from .failures import describe
from .journal import Journal
from .pipeline import HandlerCall, Pipeline


def dry_run(job: Job) -> Failure | None:
    """Return why a run could not succeed, or None. The handler is not called, nor a write kept."""
    attempt = DryRun(job)
    try:
        with rolled_back():
            attempt.perform()
    except Exception as error:
        known = classify(error, attempt.definition.policy)
        return describe(job.task, error, known, attempt.redactor())
    return None


@contextmanager
def rolled_back() -> Iterator[None]:
    with ExitStack() as stack:
        for alias in {DEFAULT_DB_ALIAS, database()}:
            stack.enter_context(transaction.atomic(alias))
            stack.callback(transaction.set_rollback, True, alias)
        yield


class DryRun(Pipeline):
    """The attempt that a dead job's replay would make, with a claim that holds nothing."""

    claim: Claim | None = None
    seconds = 0.0
    is_atomic = False
    has_log = False

    def __init__(self, row: Job) -> None:
        self._row, self.task = row, row.task

    def load(self) -> HandlerCall:
        row = self._row
        self.definition = definition = load_definition(row.task)
        self.claim = claims.as_if_replayed(row)
        if row.envelope:
            Envelope.load(row.envelope)
        arguments = definition.prepare(Arguments.load(row.payload, row.secrets), row.version)
        self.journal = _ReadOnlyJournal(self.held, definition)
        precheck = definition.policy.precheck or _passes
        if iscoroutinefunction(precheck):
            precheck = async_to_sync(precheck)
        kwargs = {} if precheck is _passes else definition.with_defaults(arguments)
        return HandlerCall(precheck, (), kwargs, row.scheduled_at, row.metadata)

    def check_key(self) -> None:
        """Raise what would stop the replay. A duplicate goes on, as the preview reports that."""
        super().check_key()
        recorded = journals.of_job(self._row, self.definition.names).defer("result")
        renames.check_ahead(list(recorded), self.definition)

    def call(self, handler: HandlerCall) -> AttemptReport:
        # The middleware runs too, so that a precheck sees the job's tenant.
        if handler.function is not _passes:
            super().call(handler)
        if self.returned is False:
            raise InvalidInput("The task's precheck returned False.", reason="precheck_failed")
        return AttemptReport(Ending.SUCCEED)

    def store_checkpoint(self, text: str) -> None:
        """Drop the checkpoint, because a dry run keeps no write."""

    def set_progress(self, done: Any, total: Any, note: Any) -> None:
        """Drop the progress too."""

    def stored_arguments(self) -> list[Arguments]:
        return [Arguments.load_what_can_be(self._row.payload, self._row.secrets)]


def _passes() -> None:
    """Stand in for the precheck of a task that has none."""


class _ReadOnlyJournal(Journal):
    def _use_name(self, kind: Effect.Kind, name: str, digests: list[str]) -> NoReturn:
        raise self.stop(
            RuntimeError(f"A precheck only reads, so it cannot have the {kind} {name!r}.")
        )

    def _refuse_misuse(self, kind: Effect.Kind) -> None:
        """Leave the refusal to `_use_name`, which knows the name."""
