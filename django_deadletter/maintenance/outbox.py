"""Sending brokered jobs to their sources. A broker may hang, so each source has a thread."""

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
from ..store import db, outbox

_BATCH = 100
_MOST_REFUSED = 3
# How long a worker's maintenance waits for a broker, and a process that is about to exit.
_BRIEFLY = 0.25
_PATIENCE = 10.0


class _Sender:
    def __init__(self, source: str) -> None:
        self._source = source
        self._thread: threading.Thread | None = None
        self._sent = 0
        self._failed_at = self._spool_read_at = self._spool_failed_at = -math.inf

    def run(self, patience: float, reads_spool: bool) -> int:
        """Returns how many have been sent since the last call."""
        if self._thread and self._thread.is_alive():
            if patience > _BRIEFLY:
                self._thread.join(patience)
            if self._thread.is_alive():
                return 0
        is_brief = patience <= _BRIEFLY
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
                thread.join(patience)
        sent, self._sent = self._sent, 0
        return sent

    def _in_a_thread(self, reads_spool: bool) -> None:
        try:
            self._send_all(reads_spool)
        except Exception as error:
            self._report("Jobs could not be read for", error)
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
            # It goes on past a job that cannot be sent. Several mean that the broker is down.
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
            self._report(f"Job {job_id} could not be sent to", error)
            return False
        self._sent += 1
        return True

    def _failed_within(self, seconds: float) -> bool:
        return time.monotonic() - self._failed_at < seconds

    def _report(self, what: str, error: Exception) -> None:
        """Once for each outage. If it lasts, the queue counts as stalled, which is an alert."""
        if not self._failed_within(timings().broker_outage):
            log_error(f"{what} {self._source}", error)
        self._failed_at = time.monotonic()


def _outgoing(job: Job) -> Outgoing:
    if not job.envelope or not job.origin:
        raise UnknownTask("The job has lost its message.")
    (arguments, *_), redactor = redacted.opened(job)
    return Outgoing(
        task=_name_now(job.task),
        queue=job.queue,
        ticket=Ticket(job.origin, job.attempts, is_sent=True, must_claim=True),
        message=Envelope.load(job.envelope).message,
        spent=retries.spent(job.budget),
        timeout=json.loads(job.overrides or "{}").get("timeout"),
        shown=redactor.value(arguments.by_name(), 1000),
    )


def _name_now(task: str) -> str:
    """A task of ours may have it as an alias too, and its own queue would not know that one."""
    new_name = None if sources.find(task) else new_name_of(task)
    return new_name if new_name and sources.find(new_name) else task


_senders: dict[str, _Sender] = {}
os.register_at_fork(after_in_child=_senders.clear)


def send(patience: float = _PATIENCE, reads_spool: bool = True) -> int:
    """Write what is spooled and send what is due. A bridge calls this when its worker boots."""
    senders = (_senders.setdefault(name, _Sender(name)) for name in sources.registered)
    return sum(sender.run(patience, reads_spool) for sender in senders)


def send_soon() -> int:
    """Do the same, and leave a slow broker to its thread."""
    return send(_BRIEFLY)


def wake() -> None:
    """Send what a bridge's own write has made due."""
    send(_BRIEFLY, reads_spool=False)
