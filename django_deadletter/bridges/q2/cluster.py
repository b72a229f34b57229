"""
Hooks the bridge into a django-q2 cluster.

The cluster's sentinel hands queues and a broker to the processes that it forks. Our subclass wraps
those, and nothing else of django-q2 is replaced.
"""

import mmap
import os
from collections.abc import Callable
from functools import partial
from multiprocessing import RawArray
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from django_q import cluster

from ...errors import JobError, Timeout, WorkerLost
from ...execution.job_log import MEMORY_BYTES, Ring
from ...maintenance import outbox
from ...models import Job
from ...payloads.redaction import Redactor
from ...policy.sources import Ticket
from ...worker.children import describe_exit
from .. import faults, spool
from ..delivery import Delivery, Message
from ..message import definition_without_function
from . import unreadable
from .packages import SOURCE, name_of
from .running import NamedCall, PackageRun

# A worker's timer when no time-out is running, and when the sentinel is to stop it.
_IDLE, _OVERDUE = -1, 0


class LostAttempt(NamedTuple):
    """The attempt that a worker died in."""

    job_id: int
    attempt: int
    # `Delivery.pack()`, if the database was down and so the attempt has no job.
    packed: str
    error: JobError
    log: str

    def record(self) -> None:
        if self.packed:
            return Delivery.unpack(self.packed).lose(self.error, may_return=False, log=self.log)
        for task, origin in Job.objects.filter(pk=self.job_id).values_list("task", "origin"):
            ticket = Ticket(origin or "", self.attempt - 1, is_sent=True, must_claim=True)
            definition = definition_without_function(task)
            message = Message(SOURCE, ticket, definition, "", (), {}, seal=dict)
            Delivery(message).lose(self.error, may_return=True, log=self.log)
        return None


class WorkerQueue:
    """A worker's end of the task queue. It hands over only the packages that are to be run."""

    def __init__(
        self,
        queue: Any,
        broker: Any,
        timer: Any,
        lost: LostAttempt | None,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self._queue, self._broker, self._timer, self._lost = queue, broker, timer, lost
        self._is_stopping, self._has_booted = is_stopping, False
        # Shared memory that tells the sentinel, after a kill, what the worker was running: the
        # job's id and attempt, or else the length of the packed delivery that is in the file.
        self._running: Any = RawArray("q", 3)
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        # The sentinel also reads what that attempt had logged.
        self.ring = Ring(memoryview(mmap.mmap(-1, MEMORY_BYTES)))

    def running(self) -> tuple[int, int, str]:
        job_id, attempt, length = self._running
        return job_id, attempt, os.pread(self._file.fileno(), length, 0).decode()

    def close(self) -> None:
        self._file.close()

    def get(self) -> Any:
        if not self._has_booted:
            self._has_booted = True
            with faults.contained("The loss of a django-q2 worker could not be recorded"):
                if self._lost:
                    self._lost.record()
            with faults.contained("Waiting jobs could not be sent to django-q2"):
                outbox.send()
        while (package := self._queue.get()) != "STOP":
            if package := self._admit(package):
                break
        return package

    def _admit(self, package: dict[str, Any]) -> dict[str, Any] | None:
        with faults.contained(f"The django-q2 task {package.get('name')} is not run"):
            run = PackageRun(package, self._broker, self._stop_timer, self._clear)
            run.delivery.shared_ring = self.ring
            if can_redeliver := package["ack_id"] is not None:
                run.delivery.is_stopping = self._is_stopping
            if not run.begin():
                return None
            if claim := run.delivery.claim:
                self._running[:] = claim.id, claim.attempts, 0
            elif not can_redeliver:
                with faults.contained(f"A kill would lose {package.get('name')} without a trace"):
                    packed = run.delivery.pack().encode()
                    self._running[2] = os.pwrite(self._file.fileno(), packed, 0)
            return run.package
        # The bridge failed, so fail the task too. django-q2 keeps a `Failure` or delivers it again.
        refusal = NamedCall(name_of(package["func"]))
        refusal.run = partial(_refuse, package, package["func"])
        package["func"] = refusal
        return package

    def _stop_timer(self) -> None:
        self._timer.value = _IDLE

    def _clear(self) -> None:
        self._running[:] = 0, 0, 0
        self.ring.clear()


def _refuse(package: dict[str, Any], function: Any, *call: Any) -> None:
    package["func"] = function
    raise RuntimeError("It was not run, because django-deadletter failed. The log says why.")


def _push(*args: Any) -> None:
    """Run the pusher, which also empties the spool, because it lasts and never forks."""
    spool.watch(SOURCE)
    cluster.pusher(*args)


class Sentinel(cluster.Sentinel):  # type: ignore[misc]
    # A dead worker's replacement records the loss, so the sentinel never waits for the database.
    _loss: LostAttempt | None = None

    def spawn_process(self, target: Any, *args: Any) -> Any:
        worker_queue = None
        if target is cluster.pusher:
            queue, event, broker = args
            target, args = _push, (queue, event, unreadable.FilteringBroker(broker))
        elif target is cluster.worker:
            queue, results, timer, timeout = args
            worker_queue = WorkerQueue(queue, self.broker, timer, self._loss, self.event_out.is_set)
            args, self._loss = (worker_queue, results, timer, timeout), None
        process = super().spawn_process(target, *args)
        process.worker_queue = worker_queue
        return process

    def reincarnate(self, process: Any) -> None:
        with faults.contained("The loss of a django-q2 worker could not be examined"):
            self._loss = _loss_of(process)
        super().reincarnate(process)
        if process.worker_queue:
            process.worker_queue.close()


def _loss_of(process: Any) -> LostAttempt | None:
    if not process.worker_queue or not any(process.worker_queue.running()):
        return None
    error: JobError
    if process.timer.value == _OVERDUE:
        # django-q2 would kill the worker next, but it has to be dead before its job may run again.
        process.terminate()
        process.join(1)
        error = Timeout("It did not stop at its time-out, so its worker was killed.")
    else:
        how = describe_exit(process.exitcode)
        error = WorkerLost(f"Its django-q2 worker is gone: {how}.", reason=how)
    job_id, attempt, packed = process.worker_queue.running()
    if process.is_alive():
        return None
    log = process.worker_queue.ring.to_store(Redactor())
    return LostAttempt(job_id, attempt, packed, error, log)


def switch_on() -> None:
    cluster.Sentinel = Sentinel
