"""Everything that an attempt does before its handler, and the task's own `precheck`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import iscoroutinefunction
from typing import NoReturn

from asgiref.sync import async_to_sync
from django.db import DEFAULT_DB_ALIAS, transaction

from ..client import context, middleware
from ..core.records import Ending, Failure
from ..errors import InvalidInput, Skip
from ..models import Job
from ..models.base import database
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..payloads.envelopes import Envelope
from ..policy.classification import classify
from ..policy.definitions import find_definition, load_definition
from ..policy.options import for_one_run
from ..policy.retries import rule
from ..store import claims, effects
from . import renames
from .failures import describe
from .journal import Journal


def dry_run(job: Job) -> Failure | None:
    """Why a run could not succeed, or None. It never calls the handler, and keeps no write."""
    try:
        with rolled_back():
            _rehearse(job)
    except Exception as error:
        definition = find_definition(job.task)
        redactor = definition.redactor(Arguments.load_what_can_be(job.payload, job.secrets))
        return describe(job.task, error, classify(error, definition.policy), redactor)
    return None


@contextmanager
def rolled_back() -> Iterator[None]:
    with ExitStack() as stack:
        for alias in {DEFAULT_DB_ALIAS, database()}:
            stack.enter_context(transaction.atomic(alias))
            stack.callback(transaction.set_rollback, True, alias)
        yield


def _rehearse(job: Job) -> None:
    definition, claim = load_definition(job.task), claims.as_if_replayed(job)
    if job.envelope:
        Envelope.load(job.envelope)
    stored = Arguments.load(job.payload, job.secrets)
    arguments = definition.prepare(stored, job.version)
    journal = _ReadOnlyJournal(lambda: claim, definition)
    journal.check_key()
    renames.foresee(list(effects.of_job(job, definition.names).defer("result")), definition)
    if (precheck := definition.policy.precheck) is None:
        return
    if iscoroutinefunction(precheck):
        precheck = async_to_sync(precheck)
    redactor = definition.redactor(Arguments.load(job.payload, job.secrets))

    def is_final(error: BaseException) -> bool:
        policy = for_one_run(definition.policy, job.overrides)
        if isinstance(known := classify(error, policy), Skip):
            return False
        outcome = rule(policy, claim, describe(job.task, error, known, redactor), 0.0)
        return outcome.ending in (Ending.DIE, Ending.SKIP)

    # With the middleware, so that a precheck sees the job's tenant.
    current = context.CurrentJob(
        id=str(job.pk),
        task=job.task,
        attempt=claim.attempts,
        scheduled_at=job.scheduled_at,
        metadata=encoding.load(job.metadata) or {},
        checkpoint=encoding.load(job.checkpoint),
        _journal=journal,
        _is_final=is_final,
        _redactor=lambda: redactor,
    )
    with context.running_as(current), journal:
        passed = middleware.wrap(current, partial(precheck, **definition.with_defaults(arguments)))
    if passed is False:
        raise InvalidInput("The task's precheck returned False.", reason="precheck_failed")


class _ReadOnlyJournal(Journal):
    def run_effect(self, call: context.EffectCall) -> NoReturn:
        problem = f"A precheck only reads, so it cannot have the effect {call.name!r}."
        raise self.stop(RuntimeError(problem))
