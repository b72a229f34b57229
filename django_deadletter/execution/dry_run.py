"""Everything that an attempt does before its handler, and the task's own `precheck`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import iscoroutinefunction

from asgiref.sync import async_to_sync
from django.db import DEFAULT_DB_ALIAS, transaction

from .. import context, middleware, payloads
from ..arguments import Arguments
from ..envelopes import Envelope
from ..errors import InvalidInput
from ..models import Job
from ..models.base import database
from ..policy.classification import classify
from ..policy.definitions import find_definition, load_definition
from ..records import Failure
from .failures import describe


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
    definition = load_definition(job.task)
    if job.envelope:
        Envelope.load(job.envelope)
    arguments = definition.prepare(Arguments.load(job.payload, job.secrets), job.version)
    if (precheck := definition.policy.precheck) is None:
        return
    if iscoroutinefunction(precheck):
        precheck = async_to_sync(precheck)
    # With the middleware, so that a precheck sees the job's tenant.
    current = context.CurrentJob(
        id=str(job.pk),
        task=job.task,
        attempt=job.attempts + 1,
        scheduled_at=job.scheduled_at,
        metadata=payloads.load(job.metadata) or {},
        checkpoint=payloads.load(job.checkpoint),
        _effect=_refuse_effect,
    )
    with context.running_as(current):
        passed = middleware.wrap(current, partial(precheck, **definition.with_defaults(arguments)))
    if passed is False:
        raise InvalidInput("The task's precheck returned False.", reason="precheck_failed")


def _refuse_effect(name: str, *args: object) -> None:
    raise RuntimeError(f"A precheck only reads, so it cannot have the effect {name!r}.")
