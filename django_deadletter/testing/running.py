"""Running jobs through the real engine, in the test's own process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from datetime import timedelta
from typing import Any

from django.db import connections, transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now
from django.test import TestCase

from ..backend import DeadLetterBackend
from ..core import values
from ..core.compat import Task, TaskResult
from ..core.records import Claim, Ending, Outcome
from ..execution.run import Host, Run
from ..models import Effect, Job, Key, Replay, ReplayPace
from ..models.key import BREAKERS
from ..monitoring.alerts.delivery import signal_next_death
from ..payloads.arguments import Arguments
from ..policy.definitions import define
from ..services.replay import driver
from ..store import claims, db, events, gate, outcomes, transitions, waiting
from ..store.picking.picker import Picker
from . import clock
from .shared_connection import SharedConnectionJournal

_ANY_JOB = range(2**15)


def run_jobs(
    *,
    limit: int = 1000,
    advance: float | timedelta | None = None,
    only: "Task[Any, Any] | Iterable[Task[Any, Any]] | None" = None,
) -> "list[TaskResult[Any, Any]]":
    """
    Run jobs until none is left, or with `only` the jobs of those tasks.

    Retries, delayed jobs, sleeps and replays run without their waits, and no wait expires. With
    `advance`, that much time passes instead, and only what falls due in it runs.

    Returns the result of each job that ran, in the order of their first attempts. A job that
    fails raises nothing: it becomes a dead letter, as it would under a worker.
    """
    source = _JobSource(advance, only)
    ran: dict[int, str] = {}
    for _ in range(limit + 1):
        if (claim := source.next_claim()) is None:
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
    wanted, found, matches = _search(task, args, kwargs)
    if not matches:
        others = _listed(found.values()) or " none"
        raise AssertionError(f"No job of {define(task).name} has {wanted!r}. Enqueued:{others}")
    return [task.get_result(str(job_id)) for job_id in matches]


def assert_not_enqueued(task: "Task[Any, Any]", /, *args: Any, **kwargs: Any) -> None:
    """Fail if an unfinished job of this task has these arguments, or with none given, any."""
    # A mistyped name would match no job, and so pass. A decorator may take other arguments.
    if not hasattr(task.func, "__wrapped__"):
        define(task).signature.bind_partial(*args, **kwargs)
    _, found, matches = _search(task, args, kwargs)
    if matches:
        raise AssertionError(
            f"{define(task).name} is enqueued:{_listed(map(found.__getitem__, matches))}"
        )


def _search(
    task: "Task[Any, Any]", args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], dict[int, Arguments], list[int]]:
    """Return the given arguments by name, those of each unfinished job, and the ids that match."""
    require_our_backend(task)
    definition = define(task)
    wanted = definition.arguments(args, kwargs).by_name()
    # Compared as the handler gets them, so that one instant in two time zones is the same.
    values = definition.as_hinted((), wanted)[1]
    unfinished = Job.objects.filter(task=definition.name, finished_at=None).order_by("pk")
    found = {job.pk: Arguments.load(job.payload, job.secrets) for job in unfinished}
    matches = [
        job_id
        for job_id, arguments in found.items()
        if values.items()
        <= definition.as_hinted((), definition.with_defaults(arguments))[1].items()
    ]
    return wanted, found, matches


def _listed(calls: Iterable[Arguments]) -> str:
    return "".join(f"\n  {arguments.by_name()!r}" for arguments in calls)


def require_our_backend(task: "Task[Any, Any]") -> None:
    if not isinstance(task.get_backend(), DeadLetterBackend):
        raise AssertionError(f"TASKS[{task.backend!r}] must use DeadLetterBackend in this test.")


def run(claim: Claim) -> Outcome:
    attempt = Run(claim, InlineHost())
    outcome = copy_context().run(attempt.execute)
    # With the waits skipped, a test's few failures would look like an outage that never ends.
    outcome.symptom = None
    if not outcome.is_recorded:
        outcomes.record([outcome])
    attempt.announce(outcome)
    return outcome


class _JobSource:
    """Claims one job after another, and lets time pass when none is due."""

    def __init__(self, advance: float | timedelta | None, only: Any) -> None:
        try:
            self._time_left = None if advance is None else values.seconds(advance)
        except ValueError as error:
            raise ValueError(f"advance: {error}") from None
        self._picker, self._jobs, self._has_filter = Picker(), Job.objects.all(), only is not None
        if only is not None:
            tasks: list[Any] = [only] if isinstance(only, Task | str) else list(only)
            if not all(isinstance(task, Task) for task in tasks):
                raise TypeError(f"`only` takes a task or a list of tasks, not {only!r}.")
            self._jobs = self._jobs.filter(task__in=[n for t in tasks for n in define(t).names])

    def next_claim(self) -> Claim | None:
        while True:
            admitted, claimed = self._claim()
            if admitted:
                return admitted[0]
            if not (claimed or self._queue_what_is_due() or self._pass_time()):
                return None

    def _claim(self) -> tuple[list[Claim], int]:
        if not self._has_filter:
            admitted, _, claimed = claims.take("test", (), 1, _ANY_JOB, self._picker)
            return admitted, claimed
        queued = self._jobs.filter(state=Job.State.QUEUED, is_brokered=False)
        if not (job := queued.order_by("-priority", "pk").only("pk").first()):
            return [], 0
        with db.transaction():
            return gate.admit(transitions.claim_by_id(job.pk, transitions.CLAIM, "test"))[0], 1

    def _queue_what_is_due(self) -> bool:
        if self._time_left is None:
            Replay.objects.filter(start_at__gt=Now()).update(start_at=Now())
            limits = Key.objects.filter(kind__in=[Key.Kind.SERVICE_LIMIT, *BREAKERS])
            limits.update(starts=[], paused_until=None)
        ReplayPace.objects.all().delete()
        if driver.drive() or any(events.deliver()) or waiting.check_parents():
            return True
        with db.transaction():
            gate.check_soon()
        if gate.check_due()[0] or claims.promote()[0]:
            return True
        return self._time_left is not None and any(waiting.check_due())

    def _pass_time(self) -> bool:
        """Go to the next moment at which something is due. Return False if there is none."""
        if self._time_left is None:
            return skip_next_wait(self._jobs)
        if not self._time_left:
            return False
        seconds = min(clock.seconds_to_next(self._jobs), self._time_left)
        clock.pass_time(seconds)
        self._time_left -= seconds
        return True


def skip_next_wait(jobs: QuerySet[Job]) -> bool:
    """End the next delay or sleep of these jobs, as if it had passed. Return whether one had."""
    sleeps = Effect.objects.filter(kind=Effect.Kind.SLEEP, state=Effect.State.WAITING)
    delayed = jobs.filter(Q(state=Job.State.SCHEDULED) | Q(waits_in__in=sleeps.values("pk")))
    if not (job := delayed.order_by("run_at", "pk").only("waits_in").first()):
        return False
    if job.waits_in:
        sleeps.filter(pk=job.waits_in).update(due_at=db.now())
        transitions.apply_to_ids(transitions.WAKE, [job.pk])
    else:
        claims.end_wait(job.pk)
        transitions.apply_to_ids(transitions.PROMOTE, [job.pk])
    return True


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
