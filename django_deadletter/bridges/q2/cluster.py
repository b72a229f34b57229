"""
Our place in a cluster. Its sentinel hands queues and a broker to the processes that it forks, and
we put ourselves in between. Nothing else of django-q2 is replaced.
"""

import os
from collections.abc import Callable
from functools import partial
from multiprocessing import RawArray
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from django_q import cluster

from ...errors import JobError, Timeout, WorkerLost
from ...maintenance import outbox
from ...models import Job
from ...policy.definitions import from_settings_alone
from ...policy.sources import Ticket
from ...worker.children import describe_exit
from .. import faults, spool
from ..delivery import Delivery, Message
from ..message import read_definition
from . import unreadable
from .packages import SOURCE, name_of
from .running import Call, Run

# A worker's timer when no time-out is running, and when the sentinel is to stop it.
_IDLE, _OVERDUE = -1, 0


class Loss(NamedTuple):
    """The attempt that a worker died in."""

    job_id: int
    attempt: int
    # `Delivery.pack()`, if the database was down and so the attempt has no job.
    packed: str
    error: JobError

    def record(self) -> None:
        if self.packed:
            return Delivery.unpack(self.packed).lose(self.error, may_return=False)
        for task, origin in Job.objects.filter(pk=self.job_id).values_list("task", "origin"):
            ticket = Ticket(origin or "", self.attempt - 1, is_sent=True, must_claim=True)
            definition = read_definition(task, partial(from_settings_alone, task))
            message = Message(SOURCE, ticket, definition, "", (), {}, seal=dict)
            Delivery(message).lose(self.error, may_return=True)
        return None


class Inbox:
    """A worker's end of the task queue. It only hands over what is to be run."""

    def __init__(
        self,
        queue: Any,
        broker: Any,
        timer: Any,
        inherited: Loss | None,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self._queue, self._broker, self._timer, self._inherited = queue, broker, timer, inherited
        self._is_stopping, self._has_booted = is_stopping, False
        # What it runs, where the sentinel can still read it after a kill: the id and attempt of
        # its job, or else the length of its packed delivery, which is in the file.
        self._running: Any = RawArray("q", 3)
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115

    def running(self) -> tuple[int, int, str]:
        job_id, attempt, length = self._running
        return job_id, attempt, os.pread(self._file.fileno(), length, 0).decode()

    def close(self) -> None:
        self._file.close()

    def get(self) -> Any:
        if not self._has_booted:
            self._has_booted = True
            with faults.contained("The loss of a django-q2 worker could not be recorded"):
                if self._inherited:
                    self._inherited.record()
            with faults.contained("Waiting jobs could not be sent to django-q2"):
                outbox.send()
        while (package := self._queue.get()) != "STOP":
            if package := self._admit(package):
                break
        return package

    def _admit(self, package: dict[str, Any]) -> dict[str, Any] | None:
        with faults.contained(f"The django-q2 task {package.get('name')} is not run"):
            run = Run(package, self._broker, self._stop_timer, self._clear)
            if comes_back := package["ack_id"] is not None:
                run.delivery.is_stopping = self._is_stopping
            if not run.begin():
                return None
            if claim := run.delivery.claim:
                self._running[:] = claim.id, claim.attempts, 0
            elif not comes_back:
                with faults.contained(f"A kill would lose {package.get('name')} without a trace"):
                    packed = run.delivery.pack().encode()
                    self._running[2] = os.pwrite(self._file.fileno(), packed, 0)
            return run.package
        # It would run unprotected. django-q2 keeps it as a `Failure`, or delivers it again.
        refusal = Call(name_of(package["func"]))
        refusal.run = partial(_refuse, package, package["func"])
        package["func"] = refusal
        return package

    def _stop_timer(self) -> None:
        self._timer.value = _IDLE

    def _clear(self) -> None:
        self._running[:] = 0, 0, 0


def _refuse(package: dict[str, Any], function: Any, *call: Any) -> None:
    package["func"] = function
    raise RuntimeError("It was not run, because django-deadletter failed. The log says why.")


def _push(*args: Any) -> None:
    """The pusher lasts as long as its cluster and never forks, so it empties the spool."""
    spool.watch(SOURCE)
    cluster.pusher(*args)


class Sentinel(cluster.Sentinel):  # type: ignore[misc]
    # The worker that takes a dead one's place records it, so the sentinel never waits for us.
    _loss: Loss | None = None

    def spawn_process(self, target: Any, *args: Any) -> Any:
        inbox = None
        if target is cluster.pusher:
            queue, event, broker = args
            target, args = _push, (queue, event, unreadable.Screen(broker))
        elif target is cluster.worker:
            queue, results, timer, timeout = args
            inbox = Inbox(queue, self.broker, timer, self._loss, self.event_out.is_set)
            args, self._loss = (inbox, results, timer, timeout), None
        process = super().spawn_process(target, *args)
        process.inbox = inbox
        return process

    def reincarnate(self, process: Any) -> None:
        with faults.contained("The loss of a django-q2 worker could not be examined"):
            self._loss = _loss_of(process)
        super().reincarnate(process)
        if process.inbox:
            process.inbox.close()


def _loss_of(process: Any) -> Loss | None:
    if not process.inbox or not any(process.inbox.running()):
        return None
    error: JobError
    if process.timer.value == _OVERDUE:
        # django-q2 does this next. It has to be dead before its job may run again.
        process.terminate()
        process.join(1)
        error = Timeout("It did not stop at its time-out, so its worker was killed.")
    else:
        how = describe_exit(process.exitcode)
        error = WorkerLost(f"Its django-q2 worker is gone: {how}.", reason=how)
    job_id, attempt, packed = process.inbox.running()
    return None if process.is_alive() else Loss(job_id, attempt, packed, error)


def switch_on() -> None:
    cluster.Sentinel = Sentinel
