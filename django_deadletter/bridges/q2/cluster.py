"""
Our place in a cluster. Its sentinel hands queues and a broker to the processes that it forks, and
we put ourselves in between. Nothing else of django-q2 is replaced.
"""

from multiprocessing import RawArray
from typing import Any, NamedTuple

from django_q import cluster

from ...errors import JobError, Timeout, WorkerLost
from ...models import Job
from ...policy.definitions import from_settings_alone
from ...sources import Ticket
from ...worker import outbox
from ...worker.children import describe_exit
from .. import faults
from ..delivery import Delivery, Message
from . import unreadable
from .packages import SENT, SOURCE
from .running import Run

# A worker's timer when no time-out is running, and when the sentinel is to stop it.
_IDLE, _OVERDUE = -1, 0


class Loss(NamedTuple):
    """The attempt that a worker died in."""

    job_id: int
    attempt: int
    error: JobError

    def record(self) -> None:
        for task, origin in Job.objects.filter(pk=self.job_id).values_list("task", "origin"):
            ticket = Ticket(origin or "", self.attempt - 1, is_sent=True, must_claim=True)
            message = Message(SOURCE, ticket, from_settings_alone(task), "", (), {}, seal=dict)
            Delivery(message).lose(self.error, may_return=True)


class Inbox:
    """A worker's end of the task queue. It only hands over what is to be run."""

    def __init__(self, queue: Any, broker: Any, timer: Any, inherited: Loss | None) -> None:
        self._queue, self._broker, self._timer, self._inherited = queue, broker, timer, inherited
        self._has_booted = False
        # The id and attempt of its job, where the sentinel can still read them after a kill.
        self.running: Any = RawArray("q", 2)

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
        with faults.contained(f"The django-q2 task {package.get('name')} goes without the bridge"):
            run = Run(package, self._broker, self._stop_timer, self._clear)
            if not run.begin():
                return None
            if claim := run.delivery.claim:
                self.running[:] = claim.id, claim.attempts
            return run.package
        return None if SENT in package else package

    def _stop_timer(self) -> None:
        self._timer.value = _IDLE

    def _clear(self) -> None:
        self.running[:] = 0, 0


class Sentinel(cluster.Sentinel):  # type: ignore[misc]
    # The worker that takes a dead one's place records it, so the sentinel never waits for us.
    _loss: Loss | None = None

    def spawn_process(self, target: Any, *args: Any) -> Any:
        inbox = None
        with faults.contained("A django-q2 process goes without the bridge"):
            if target is cluster.pusher:
                queue, event, broker = args
                args = queue, event, unreadable.Screen(broker)
            elif target is cluster.worker:
                queue, results, timer, timeout = args
                inbox = Inbox(queue, self.broker, timer, self._loss)
                args, self._loss = (inbox, results, timer, timeout), None
        process = super().spawn_process(target, *args)
        process.inbox = inbox
        return process

    def reincarnate(self, process: Any) -> None:
        with faults.contained("The loss of a django-q2 worker could not be examined"):
            self._loss = _loss_of(process)
        super().reincarnate(process)


def _loss_of(process: Any) -> Loss | None:
    if not process.inbox or not process.inbox.running[0]:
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
    job_id, attempt = process.inbox.running
    return None if process.is_alive() else Loss(job_id, attempt, error)


def switch_on() -> None:
    cluster.Sentinel = Sentinel
