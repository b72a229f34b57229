"""Running jobs through the real engine, in the test's own process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any

from django.db import connections, transaction
from django.db.models.functions import Now
from django.test import TestCase

from ..backend import DeadLetterBackend
from ..core.compat import Task, TaskResult
from ..core.records import Claim, Ending, Outcome
from ..execution.run import Host, Run
from ..models import Job, Key, Replay, ReplayPace
from ..models.key import BREAKERS
from ..monitoring.alerts.delivery import signal_next_death
from ..payloads.arguments import Arguments
from ..policy.definitions import define
from ..services.replay import driver
from ..store import claims, db, gate, outcomes
from ..store.picking.picker import Picker
from .shared_connection import SharedConnectionJournal

_ANY_JOB = range(2**15)


def run_jobs(*, limit: int = 1000) -> "list[TaskResult[Any, Any]]":
    """
    Run jobs until none is left: also retries, delayed jobs and replays, without their waits.

    Returns the result of each job that ran, in the order of their first attempts. A job that
    fails raises nothing: it becomes a dead letter, as it would under a worker.
    """
    ran: dict[int, str] = {}
    picker = Picker()
    for _ in range(limit + 1):
        if (claim := next_claim(picker)) is None:
            backends = {alias: DeadLetterBackend(alias, {}) for alias in ran.values()}
            return [backends[alias].get_result(str(job_id)) for job_id, alias in ran.items()]
        ran.setdefault(claim.id, claim.backend)
        if run(claim).ending is Ending.DIE:
            while signal_next_death():
                pass
    raise AssertionError(f"Jobs are still coming after {limit} attempts. Raise `limit` if need be.")


def assert_enqueued(
    task: "Task[Any, Any]", /, *args: Any, **kwargs: Any
) -> "list[TaskResult[Any, Any]]":
    """Fail unless an unfinished job of this task has these arguments. Returns those that do."""
    require_our_backend(task)
    definition = define(task)
    wanted = definition.arguments(args, kwargs).by_name()
    # Compared as the handler gets them, so that one instant in two time zones is the same.
    values = definition.as_hinted((), wanted)[1]
    waiting = Job.objects.filter(task=definition.name, finished_at=None).order_by("pk")
    found = {job.pk: Arguments.load(job.payload, job.secrets) for job in waiting}
    matches = [
        task.get_result(str(job_id))
        for job_id, arguments in found.items()
        if values.items()
        <= definition.as_hinted((), definition.with_defaults(arguments))[1].items()
    ]
    if not matches:
        others = "".join(f"\n  {arguments.by_name()!r}" for arguments in found.values()) or " none"
        raise AssertionError(f"No job of {definition.name} has {wanted!r}. Enqueued:{others}")
    return matches


def require_our_backend(task: "Task[Any, Any]") -> None:
    if not isinstance(task.get_backend(), DeadLetterBackend):
        raise AssertionError(f"TASKS[{task.backend!r}] must use DeadLetterBackend in this test.")


def next_claim(picker: Picker | None = None) -> Claim | None:
    while True:
        admitted, _, claimed = claims.take("test", (), 1, _ANY_JOB, picker)
        if admitted:
            return admitted[0]
        if not claimed and not _skip_ahead():
            return None


def run(claim: Claim) -> Outcome:
    attempt = Run(claim, InlineHost())
    outcome = copy_context().run(attempt.execute)
    # With the waits skipped, a test's few failures would look like an outage that never ends.
    outcome.symptom = None
    if not outcome.is_recorded:
        outcomes.record([outcome])
    attempt.announce(outcome)
    return outcome


def _skip_ahead() -> bool:
    """End the next wait. It counts towards the job's retry window as if it had passed."""
    Replay.objects.filter(start_at__gt=Now()).update(start_at=Now())
    ReplayPace.objects.all().delete()
    if driver.drive():
        return True
    Key.objects.filter(kind__in=[Key.Kind.SERVICE_LIMIT, *BREAKERS]).update(
        starts=[], paused_until=None
    )
    with db.transaction():
        gate.check_soon()
    if gate.check_due()[0]:
        return True
    claims.end_next_wait()
    return bool(claims.promote()[0])


@contextmanager
def unnoticed_savepoint(alias: str) -> Iterator[None]:
    """An atomic block that, like a TestCase's own, the code under test does not notice."""
    block = transaction.atomic(alias)
    block._from_testcase = True  # type: ignore[attr-defined]
    with block:
        yield


class InlineHost(Host):
    """Makes the handler's work behave as if it committed, even inside a test's transaction."""

    journal = SharedConnectionJournal

    @contextmanager
    def around_handler(self) -> Iterator[None]:
        failure = None
        with ExitStack() as stack:
            for connection in connections.all(initialized_only=True):
                if connection.in_atomic_block:
                    alias = connection.alias
                    stack.enter_context(
                        TestCase.captureOnCommitCallbacks(using=alias, execute=True)
                    )
                    stack.enter_context(unnoticed_savepoint(alias))
                    stack.callback(_roll_back_if_broken, connection)
            try:
                yield
            except BaseException as error:
                # Raised outside the savepoint, because a failure does not undo earlier writes.
                failure = error
        if failure:
            raise failure


def _roll_back_if_broken(connection: Any) -> None:
    in_error = 3
    if (
        connection.vendor == "postgresql"
        and connection.connection.info.transaction_status == in_error
    ):
        connection.needs_rollback = True
