"""The service that sends the bridges' queued jobs to their brokers."""

import json
import math
import os
import threading
import time

from django.db import connections

from ..core.conf import config
from ..core.timings import timings
from ..errors import UnknownTask
from ..execution.logs import log_error
from ..models import Job
from ..payloads.envelopes import Envelope
from ..policy import retries, sources
from ..policy.names import new_name_of
from ..policy.sources import Outgoing, Ticket
from ..services import redacted
from ..store import db
from ..store.brokered import outbox
from .base import RunResult, Service

_BATCH = 100
_MOST_REFUSED = 3
# How long a worker's maintenance waits for a broker, and a process that is about to exit.
_SHORT_WAIT = 0.25
_LONG_WAIT = 10.0


class OutboxSender(Service):
    name = "sent"

    def __init__(self, waits_for_broker: bool) -> None:
        self._timeout = _LONG_WAIT if waits_for_broker else _SHORT_WAIT

    @property
    def interval(self) -> float:
        return config().POLL_INTERVAL

    def run(self) -> RunResult:
        return RunResult(send(self._timeout))


class _SourceSender:
    """Sends one source's jobs. It uses a thread, because a broker may hang."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._thread: threading.Thread | None = None
        self._sent = 0
        self._failed_at = self._spool_read_at = self._spool_failed_at = -math.inf

    def run(self, timeout: float, reads_spool: bool) -> int:
        """Send for up to `timeout` seconds, and return how many have gone since the last call."""
        if self._thread and self._thread.is_alive():
            if timeout > _SHORT_WAIT:
                self._thread.join(timeout)
            if self._thread.is_alive():
                return 0
        is_brief = timeout <= _SHORT_WAIT
        if is_brief and time.monotonic() - self._spool_read_at < timings().spool_check:
            reads_spool = False
        is_resting = is_brief and self._failed_within(timings().broker_rest)
        if not is_resting and (outbox.any_due(self._source) or reads_spool):
            if db.connection().in_atomic_block:  # Another thread would not see the caller's rows.
                self._send_all(reads_spool)
            else:
                thread = threading.Thread(target=self._in_a_thread, args=[reads_spool], daemon=True)
                thread.start()
                self._thread = thread
                thread.join(timeout)
        sent, self._sent = self._sent, 0
        return sent

    def _in_a_thread(self, reads_spool: bool) -> None:
        try:
            self._send_all(reads_spool)
        except Exception as error:
            self._log_once("Jobs could not be read for", error)
        finally:
            connections.close_all()

    def _write_spooled(self) -> None:
        self._spool_read_at = now = time.monotonic()
        try:
            sources.registered[self._source].write_spooled()
        except Exception as error:
            if now - self._spool_failed_at > config().STALL_AFTER:
                self._spool_failed_at = now
                log_error(f"The spool of {self._source} could not be written", error)

    def _send_all(self, reads_spool: bool) -> None:
        if reads_spool:
            self._write_spooled()
        refused: list[int] = []
        untried: list[int] = []
        try:
            # One job that cannot be sent is passed over. Several mean that the broker is down.
            while len(refused) < _MOST_REFUSED:
                if not (untried := untried or outbox.take(self._source, _BATCH)):
                    break
                if not self._send(job_id := untried.pop(0)):
                    refused.append(job_id)
        finally:
            if refused or untried:
                outbox.put_back(refused, untried)

    def _send(self, job_id: int) -> bool:
        if (job := Job.objects.filter(pk=job_id, state=Job.State.QUEUED).first()) is None:
            return True
        try:
            sources.registered[self._source].send(_outgoing(job))
        except Exception as error:
            self._log_once(f"Job {job_id} could not be sent to", error)
            return False
        self._sent += 1
        return True

    def _failed_within(self, seconds: float) -> bool:
        return time.monotonic() - self._failed_at < seconds

    def _log_once(self, what: str, error: Exception) -> None:
        """Log an error once for each outage. A long outage also raises a stalled-queue alert."""
        if not self._failed_within(timings().broker_outage):
            log_error(f"{what} {self._source}", error)
        self._failed_at = time.monotonic()


def _outgoing(job: Job) -> Outgoing:
    if not job.envelope or not job.origin:
        raise UnknownTask("The job has lost its message.")
    (arguments, *_), redactor = redacted.opened(job)
    return Outgoing(
        task=_current_name(job.task),
        queue=job.queue,
        ticket=Ticket(job.origin, job.attempts, is_sent=True, must_claim=True),
        message=Envelope.load(job.envelope).message,
        spent=retries.spent(job.budget),
        timeout=json.loads(job.overrides or "{}").get("timeout"),
        shown=redactor.value(arguments.by_name(), 1000),
    )


def _current_name(task: str) -> str:
    """
    Return the name under which a bridge knows a task that may have been renamed.

    A task of ours may have the old name as an alias too, but no broker's worker could run that one.
    """
    new_name = None if sources.find(task) else new_name_of(task)
    return new_name if new_name and sources.find(new_name) else task


_senders: dict[str, _SourceSender] = {}
os.register_at_fork(after_in_child=_senders.clear)


def send(timeout: float = _LONG_WAIT, reads_spool: bool = True) -> int:
    """Write what is spooled, send what is due, and return how many jobs were sent."""
    senders = (_senders.setdefault(name, _SourceSender(name)) for name in sources.registered)
    return sum(sender.run(timeout, reads_spool) for sender in senders)


def wake() -> None:
    """Send what a bridge's own write has made due."""
    send(_SHORT_WAIT, reads_spool=False)
