"""
Keeps reports on the broker while our database cannot take them.

Each source has one more queue, its spool, that none of its workers consumes. An entry is a report
with its message, encrypted. It leaves the spool only after it has been written, so it outlives the
process and the host that made it. The worker that spooled it writes it, and so does maintenance.
"""

import mmap
import sys
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Protocol

import msgspec
from django.db import connections

from ..core.timings import timings
from ..execution.endings import AttemptReport
from ..execution.logs import logger
from ..maintenance import outbox
from ..payloads import encoding, encryption
from ..payloads.arguments import Arguments
from ..policy import sources
from ..policy.definitions import find_definition
from ..policy.sources import Source, Ticket
from ..store import db
from ..store.brokered import deliveries
from ..store.connections import discard
from ..store.jobs import NewJob
from . import faults
from .job_claim import JobClaim
from .message import Message, PreparedMessage, read_definition

# Seconds between two tries of a database that is down.
_PAUSE = 0.5
# Whether the spool may have entries. Forked children share this byte with their parent, so a
# worker's main process asks the broker only after one of them has spooled something.
_has_entries = mmap.mmap(-1, 1)


class Spool(Protocol):
    """A queue of encrypted entries on a source's broker."""

    def put(self, entry: str) -> None: ...

    def size(self) -> int: ...

    def first(self) -> tuple[str, Callable[[], object]] | None:
        """Return the oldest entry, and a function that removes it."""


class SpoolingSource(Source):
    @abstractmethod
    def open_spool(self) -> AbstractContextManager[Spool | None]:
        """Connect to the spool, or give None for a broker that has none."""

    def write_spooled(self) -> None:
        """Write each entry once. One that cannot be written goes last, and its error is raised."""
        failure = None
        with self.open_spool() as spool:
            for _ in range(spool.size() if spool else 0):
                assert spool
                found = None
                try:
                    with db.transaction():
                        deliveries.lock_spools()
                        if not (found := spool.first()):
                            break
                        _write(found[0])
                except Exception as error:
                    if not found or db.is_outage(error):
                        raise
                    failure = error
                    spool.put(found[0])
                found[1]()
        if failure:
            raise failure


class _SpoolEntry(msgspec.Struct):
    """One entry. The format is stored: the next release has to read what this one spools."""

    source: str
    ticket: Ticket
    task: str
    queue: str
    version: int
    # The job and its envelope, and then those of the retry that its source has published.
    jobs: list[tuple[NewJob, str | None]]
    worker: str
    is_unsure: bool
    began_at: float
    report: AttemptReport | None


def pack(hold: JobClaim, report: AttemptReport | None, successor: Message | None = None) -> str:
    """Return an encrypted entry. One with no report is only for `unpack`, not for the spool."""
    message = hold.message
    entry = _SpoolEntry(
        source=message.source,
        ticket=message.ticket,
        task=message.definition.name,
        queue=message.queue,
        version=message.version,
        jobs=[each.as_job() for each in ([hold, JobClaim(successor)] if successor else [hold])],
        worker=hold.claim.worker if hold.claim else hold.worker,
        is_unsure=hold.is_unsure and not hold.claim,
        began_at=time.time() - hold.seconds,
        report=report,
    )
    return encryption.encrypt(encoding.to_json(msgspec.to_builtins(entry)))


def unpack(text: str) -> tuple[JobClaim, AttemptReport | None, Message | None]:
    entry = msgspec.convert(encoding.from_json(encryption.decrypt(text)), _SpoolEntry)
    definition = read_definition(entry.task, lambda: find_definition(entry.task))

    def message_of(job: NewJob, envelope: str | None) -> Message:
        given = Arguments.load(job.payload, job.secrets)
        return PreparedMessage(
            entry.source,
            entry.ticket,
            definition,
            entry.queue,
            given.args,
            given.kwargs,
            seal=dict,
            job=job,
            envelope=envelope,
            job_version=entry.version,
        )

    message, *successors = (message_of(*each) for each in entry.jobs)
    hold = JobClaim(message, ago=max(time.time() - entry.began_at, 0.0))
    hold.worker, hold.is_unsure = entry.worker, entry.is_unsure
    return hold, entry.report, next(iter(successors), None)


def _write(text: str) -> None:
    hold, report, successor = unpack(text)
    assert report
    try:
        hold.record(report, successor)
    finally:
        hold.release()


def record(
    hold: JobClaim,
    report: AttemptReport,
    successor: Message | None,
    is_stopping: Callable[[], bool],
) -> bool:
    """
    Write a brokered message's report, or else spool it. Return whether it is safe. Never raises.

    With no spool to take it, this waits for the database, or until `is_stopping`.
    """
    what, is_first_try = f"{hold.message} could not be recorded", True
    while True:
        # A soft time limit may strike anywhere, also in the pause.
        with faults.contained(what):
            time.sleep(0 if is_first_try else _PAUSE)
        try:
            faults.twice(lambda: hold.record(report, successor))
        except Exception as error:
            failure = error
        else:
            hold.release()
            if hold.message.needs_gate:
                with suppress(Exception):  # Maintenance also sends the jobs that wait for its keys.
                    outbox.wake()
            return True
        if is_outage := db.is_outage(failure):
            discard(db.connection())
        if is_first_try:
            faults.log(what, failure, sys.exception())
        with faults.contained(f"{what}, nor kept") if is_first_try else suppress(Exception):
            if put(hold, report, successor):
                return True
        if not is_outage or is_stopping():
            hold.release()
            return False
        if is_first_try:
            logger.warning("%s waits in its worker for the database.", hold.message)
        is_first_try = False


def put(hold: JobClaim, report: AttemptReport, successor: Message | None = None) -> bool:
    """Add an entry to the spool. Return False if the source has no spool."""
    with _open(hold.message) as spool:
        if not spool:
            return False
        spool.put(pack(hold, report, successor))
    _has_entries[0] = True
    hold.release_after_outage()
    logger.warning("%s waits on the broker for the database.", hold.message)
    return True


def is_in_use(message: Message) -> bool:
    with faults.contained("The spool could not be read"), _open(message) as spool:
        return bool(spool and spool.size())
    return False


def _open(message: Message) -> AbstractContextManager[Spool | None]:
    source = sources.registered.get(message.source)
    return source.open_spool() if isinstance(source, SpoolingSource) else nullcontext()


def watch(source: str) -> None:
    """Start the thread that empties the spool. Call it once, in a process that lasts."""
    _has_entries[0] = True
    threading.Thread(target=_watch, args=[sources.registered[source]], daemon=True).start()


def _watch(source: Source) -> None:
    while True:
        time.sleep(_PAUSE)
        if not _has_entries[0]:
            continue
        _has_entries[0], delay = False, 0.0
        try:
            source.write_spooled()
            outbox.wake()
        except Exception as error:
            _has_entries[0] = True
            if not db.is_outage(error):
                faults.log(f"The spool of {source.name} could not be written", error, None)
                delay = timings().spool_error_rest
        with suppress(Exception):
            connections.close_all()
        time.sleep(delay)
