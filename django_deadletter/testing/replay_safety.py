"""Interrupting a task wherever a worker could die, and counting what then happens twice."""

import re
import socket
import ssl
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from unittest import mock

from django.apps import apps
from django.core import mail
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.models import QuerySet

from ..client.context import GatherCall, StepCall
from ..core.compat import Task
from ..core.records import Claim, Ending, Outcome
from ..errors import ClaimLost
from ..execution.journal import Journal
from ..execution.run import Run
from ..models import Effect, Job
from ..models.base import database
from ..store import claims, effects, events, members, outcomes, waiting
from . import running

_WRITING_REQUEST = re.compile(rb"(POST|PATCH) (\S+) HTTP/1\.")
_IDEMPOTENCY_HEADER = re.compile(rb"(?im)^[\w-]*idempotency[\w-]*:(.*)$")
# Asking for an access token is a POST that changes nothing.
_LOGIN = re.compile(rb"(?i)oauth|/token\b")
_AT_THE_END = "after the handler has returned"
_ON_TRIAL = "(on trial)"
_MOST_ATTEMPTS = 1000

_effect_name = ContextVar("django_deadletter.testing.effect", default="")


def assert_replay_safe(
    task: "Task[Any, Any]", /, *args: Any, observe: Callable[[], int] | None = None, **kwargs: Any
) -> None:
    """
    Fail if running a job of `task` again, from any point where it can be lost, repeats something.

    A resume after a wait is such a run too. It counts effects, emails, POST and PATCH requests
    outside effects, new rows and new jobs, and whatever `observe()` counts. It also fails for an
    effect that could be left half done. The database is rolled back afterwards.
    """
    running.require_our_backend(task)
    clean = _Trial(None)
    once = clean.count(task, args, kwargs, observe)
    if clean.problem:
        raise AssertionError(f"{task.module_path} fails even undisturbed: {clean.problem}")
    if halves := clean.requests_of_a_divisible_effect():
        raise AssertionError(
            f"{task.module_path} is not safe to replay. One of its effects makes several requests, "
            "so it can be left half done, and a replay must then repeat one or skip another. Give "
            "each its own effect:\n  " + "\n  ".join(halves)
        )
    for point in clean.points:
        counts = _Trial(point).count(task, args, kwargs, observe)
        repeats = [f"{what}: {n}, not {once[what]}" for what, n in counts.items() if n > once[what]]
        if repeats:
            raise AssertionError(
                f"{task.module_path} is not safe to replay. If it is lost {point} and runs "
                "again, it repeats itself:\n  " + "\n  ".join(repeats)
            )


class _Trial:
    """One job, lost once at `stop_at` and then run to its end."""

    def __init__(self, stop_at: str | None) -> None:
        self._stop_at = stop_at
        self.points: list[str] = []
        self.problem = ""
        # Whether the running attempt is the job's own or a member's, and any made-up event.
        self._is_own_attempt = False
        self._made_up = ""
        self._effect_keys: set[str] = set()
        # For each call of an effect, its writing requests and whether each had an idempotency key.
        self._within: dict[object, list[tuple[str, bool]]] = defaultdict(list)
        # The calls of effects that are running, by the name of each.
        self._running: dict[str, object] = {}
        self._requests: Counter[str] = Counter()
        self._request_keys: set[bytes] = set()

    def count(
        self, task: "Task[Any, Any]", args: Any, kwargs: Any, observe: Callable[[], int] | None
    ) -> Counter[str]:
        with ExitStack() as stack:
            for alias in {DEFAULT_DB_ALIAS, database()}:
                stack.enter_context(running.unnoticed_savepoint(alias))
                stack.callback(transaction.set_rollback, True, alias)
            # Other jobs go to another queue, so that only this one is claimed.
            Job.objects.filter(finished_at=None).update(queue="(set aside)")
            job_id = int(task.enqueue(*args, **kwargs).id)
            Job.objects.filter(pk=job_id).update(queue=_ON_TRIAL)
            counts = Counter[str]()
            counts.subtract(_count_results(observe))
            with self._watching():
                self._run_to_its_end(job_id)
            counts.update(_count_results(observe))
        counts.update({"effects": len(self._effect_keys), **self._requests})
        return counts

    def requests_of_a_divisible_effect(self) -> list[str]:
        for requests in self._within.values():
            if len(requests) > 1 and not all(has_key for _, has_key in requests):
                return [line for line, _ in requests]
        return []

    def _run_to_its_end(self, job_id: int) -> None:
        on_trial = Job.objects.filter(queue=_ON_TRIAL)
        for _ in range(_MOST_ATTEMPTS):
            admitted, _, claimed = claims.take("test", [_ON_TRIAL], 1, range(1))
            if admitted:
                self._is_own_attempt = admitted[0].id == job_id
                self._attempt(admitted[0])
            elif not (claimed or self._end_next_wait(on_trial)):
                break
        job = Job.objects.get(pk=job_id)
        if job.state == Job.State.DEAD and (error := job.dead_letter.last_error):
            self.problem = f"{job.reason}\n{error.traceback}"
        elif job.duplicate_of or not job.finished_at:
            self.problem = f"it is {job.state} ({job.reason})"
        if self.problem and (member := on_trial.filter(state="dead").exclude(pk=job_id).first()):
            self.problem += f"\nIts member {member.task} is dead: {member.reason}"
        if self.problem and self._made_up:
            self.problem += (
                f"\nThe event {self._made_up!r} had not been sent, so it got the value None. If "
                "the handler needs its value, call send_event() first."
            )

    def _attempt(self, claim: Claim) -> None:
        self._running.clear()
        outcome = Run(claim, running.InlineHost()).execute()
        try:
            if outcome.ending is Ending.WAIT and outcome.entry:
                entry = Effect.objects.get(pk=outcome.entry)
                members.jobs_of([entry.pk]).update(queue=_ON_TRIAL)
                self._pass_point(f"as it begins to wait for {entry.name!r}")
            elif outcome.ending is not Ending.RETRY:
                self._pass_point(_AT_THE_END)
        except ClaimLost:
            outcome = Outcome(outcome.id, outcome.token, Ending.HAND_BACK)
        outcome.symptom = None
        outcomes.record([outcome])

    def _end_next_wait(self, jobs: QuerySet[Job]) -> bool:
        """Skip a delay or a sleep, or else send an event that a job waits for."""
        if any(events.deliver()) or waiting.check_parents() or running.skip_next_wait(jobs):
            return True
        awaited = Effect.objects.filter(pk__in=jobs.values("waits_in")).exclude(event=None).first()
        if awaited and awaited.event:
            self._made_up = awaited.event_name or ""
            return events.send(awaited.event, "null")
        return False

    @contextmanager
    def _watching(self) -> Iterator[None]:
        begin, finish, withdraw = effects.begin, effects.finish, effects.withdraw

        def watched_begin(claim: Any, wanted: Any, *args: Any) -> Any:
            self._pass_point(f"before the effect {wanted.name!r}")
            if effect := begin(claim, wanted, *args):
                self._effect_keys.add(effect.key)
                self._running[effect.name] = object()
                _effect_name.set(effect.name)
            return effect

        def watched_finish(effect: Any, *args: Any) -> None:
            self._running.pop(effect.name, None)
            self._pass_point(f"inside the effect {effect.name!r}")
            finish(effect, *args)
            self._pass_point(f"after the effect {effect.name!r}")

        def watched_withdraw(effect: Any, *args: Any) -> None:
            self._running.pop(effect.name, None)
            withdraw(effect, *args)

        def watched_step(journal: Journal, call: StepCall) -> Any:
            def fn() -> Any:
                result = call.fn()
                self._pass_point(f"inside the step {call.name!r}")
                return result

            result = run_step(journal, replace(call, fn=fn))
            self._pass_point(f"after the step {call.name!r}")
            return result

        def watched_gather(journal: Journal, call: GatherCall) -> Any:
            def fn() -> None:
                call.fn()
                self._pass_point(f"inside the gather {call.name!r}")

            return gather(journal, replace(call, fn=fn))

        run_step, gather = Journal.run_step, Journal.gather
        with ExitStack() as stack:
            stack.enter_context(
                mock.patch.multiple(Journal, run_step=watched_step, gather=watched_gather)
            )
            stack.enter_context(
                mock.patch.multiple(
                    effects, begin=watched_begin, finish=watched_finish, withdraw=watched_withdraw
                )
            )
            # SSLSocket.sendall() goes through its send().
            for kind, method in (
                (socket.socket, "send"),
                (socket.socket, "sendall"),
                (ssl.SSLSocket, "send"),
            ):
                stack.enter_context(
                    mock.patch.object(kind, method, self._counting_requests(getattr(kind, method)))
                )
            yield

    def _pass_point(self, point: str) -> None:
        """Note a point at which a worker could die, and lose the job if it is this trial's."""
        if not self._is_own_attempt:
            return
        if point not in self.points:
            self.points.append(point)
        if point == self._stop_at:
            self._stop_at = None
            raise ClaimLost(point)

    def _counting_requests(self, send: Callable[..., Any]) -> Callable[..., Any]:
        def count_and_send(sock: socket.socket, data: Any, *args: Any) -> Any:
            head = bytes(data[:16384])
            if request := _WRITING_REQUEST.match(head):
                header = _IDEMPOTENCY_HEADER.search(head)
                key = header and request[2] + header[1]
                # A thread that an effect's function has started does not have its name.
                latest = next(reversed(self._running.values()), None)
                if within := self._running.get(_effect_name.get(), latest):
                    if not _LOGIN.search(request[2]):
                        path = request[2].partition(b"?")[0].decode(errors="replace")
                        self._within[within].append((f"{request[1].decode()} {path}", bool(key)))
                elif key not in self._request_keys:
                    self._requests[f"{request[1].decode()} requests outside an effect"] += 1
                if key:
                    self._request_keys.add(key)
            return send(sock, data, *args)

        return count_and_send


def _count_results(observe: Callable[[], int] | None) -> dict[str, int]:
    """Count the emails, jobs and rows that exist now, and what `observe` counts."""
    counts = {"emails": len(getattr(mail, "outbox", ())), "observe()": observe() if observe else 0}
    # Jobs that share an idempotency key run once between them.
    counts["jobs"] = len(
        {(task, key or pk) for pk, task, key in Job.objects.values_list("pk", "task", "key_digest")}
    )
    tables = connections[DEFAULT_DB_ALIAS].introspection.table_names()
    for model in apps.get_models(include_auto_created=True):
        if model._meta.db_table in tables and model._meta.app_label != Job._meta.app_label:
            counts[f"rows of {model._meta.label}"] = model._base_manager.using(
                DEFAULT_DB_ALIAS
            ).count()
    return counts
