"""Makes dead letters of the `Failure` rows that django-q2 wrote before the bridge was installed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from django.db import Error
from django.db.models import TextField
from django.db.models.functions import Cast
from django.utils import timezone
from django_q.brokers import Broker, get_broker
from django_q.conf import Conf
from django_q.models import Failure, OrmQ

from ...core.records import Ending
from ...errors import JobError, Timeout
from ...execution.endings import AttemptReport, decide
from ...execution.failures import describe
from ...execution.logs import brief
from ...policy.sources import Ticket
from ...store import db, jobs, outcomes
from ...store.brokered import deliveries
from ..job_claim import JobClaim
from . import packages, safe_unpickle
from .running import NOTE

_BATCH = 100
_COLUMNS = ("id", "name", "func", "hook", "group", "cluster", "started", "stopped", "attempt_count")
# These are read as text, because the fields themselves would unpickle them.
_PICKLED = {f"raw_{name}": Cast(name, TextField()) for name in ("args", "kwargs", "result")}
_TRACEBACK = "Traceback (most recent call last):\n"
# The first line after a traceback's frames, which are indented.
_RAISED = re.compile(r"^([\w.<>]+)(?::|$)", re.MULTILINE)

Row = dict[str, Any]


class ImportResult(NamedTuple):
    id: str
    # "imported", "known", "retrying" or "left_out".
    kind: str
    why: str = ""


def count() -> int:
    return int(Failure.objects.count())


def import_failures(dry_run: bool) -> Iterator[ImportResult]:
    """Import each `Failure` row and yield what became of it. The rows stay, with a note added."""
    # Read the queue first, so that a row whose retry succeeds meanwhile is not imported.
    waiting = _ids_in_the_queue()
    # Other brokers with acknowledgements cannot be listed. They retry every `retry` seconds.
    has_hidden_retries = not Conf.ORM and type(get_broker()).acknowledge is not Broker.acknowledge
    recently = timezone.now() - timedelta(seconds=3 * Conf.RETRY)
    for row in _rows():
        try:
            if _is_known(row):
                kind = "known"
            elif row["id"] in waiting or (has_hidden_retries and row["stopped"] > recently):
                kind = "retrying"
            else:
                kind = "imported" if _import(row, dry_run) else "known"
            if not dry_run:
                _leave_note(row)
            yield ImportResult(row["id"], kind)
        except safe_unpickle.NotPlainData as error:
            yield ImportResult(row["id"], "left_out", str(error))
        except Exception as error:
            if isinstance(error, Error) and db.is_outage(error):
                raise
            yield ImportResult(row["id"], "left_out", brief(error))


def _rows() -> Iterator[Row]:
    rows, last = Failure.objects.order_by("id").values(*_COLUMNS, **_PICKLED), ""
    while batch := list(rows.filter(id__gt=last)[:_BATCH]):
        yield from batch
        last = batch[-1]["id"]


def _ids_in_the_queue() -> set[str]:
    """Return the ids of queued tasks. django-q2 checks each signature before it unpickles."""
    queued = OrmQ.objects.using(Conf.ORM).iterator(_BATCH) if Conf.ORM else ()
    return {message.task_id() for message in queued}


def _is_known(row: Row) -> bool:
    if row["func"] == packages.NO_BRIDGE or deliveries.find(packages.SOURCE, row["id"]):
        return True
    return NOTE in _error_text(row)  # Its job may have been pruned since.


def _leave_note(row: Row) -> None:
    """Mark a `Failure` row as imported, so that it is still known once its job is pruned."""
    text = _error_text(row)
    if text and NOTE not in text and (job := deliveries.find(packages.SOURCE, row["id"])):
        unchanged = Failure.objects.filter(pk=row["id"], stopped=row["stopped"])
        unchanged.update(result=f"{text}{NOTE} {job.id}.\n")


def _import(row: Row, dry_run: bool) -> bool:
    if not all(part.isidentifier() for part in row["func"].split(".")):
        raise safe_unpickle.NotPlainData("its function was not stored as a dotted path")
    args, kwargs = (
        safe_unpickle.read(row["raw_args"]) or (),
        safe_unpickle.read(row["raw_kwargs"]) or {},
    )
    if not isinstance(args, tuple | list) or not isinstance(kwargs, dict):
        raise safe_unpickle.NotPlainData("its arguments are not a tuple and a dictionary")
    package = {name: row[name] for name in _COLUMNS[:-2] if row[name] is not None}
    package |= {"args": args, "kwargs": kwargs}
    queue = row["cluster"] or Conf.CLUSTER_NAME
    message = packages.message_of(package, row["func"], Ticket(row["id"]), queue)
    hold, definition = JobClaim(message), message.definition
    error, known = _error(row)
    failure = describe(definition.name, error, known, definition.redactor(hold.arguments))
    if dry_run:
        return True
    try:
        # Skip the gate, because a job that waited there would later run with nobody's decision.
        if claim := hold.late(ago=0.0):
            claim.attempts = max(row["attempt_count"], 1)
            # `hold.record` would log each old failure as a new error.
            with db.transaction():
                jobs.update_held(claim, attempts=claim.attempts)
                report = AttemptReport(Ending.RETRY, failure=failure)
                outcomes.record([decide(report, claim, definition)])
                deliveries.end_lease(claim.worker)
    finally:
        hold.release()
    return claim is not None


def _error_text(row: Row) -> str:
    with suppress(safe_unpickle.NotPlainData):
        if isinstance(text := safe_unpickle.read(row["raw_result"]), str):
            return text
    return ""


def _error(row: Row) -> tuple[Exception, JobError]:
    """Rebuild an exception from django-q2's text "message : traceback", and classify it."""
    message, _, frames = _error_text(row).partition(f" : {_TRACEBACK}")
    raised = _RAISED.search(frames.rpartition(_TRACEBACK)[2])
    module, _, name = (raised[1] if raised else "Exception").rpartition(".")
    error: Exception = type(name, (Exception,), {"__module__": module or "builtins"})(message)
    error.add_note(f"\nImported from django-q2, where it failed at {row['stopped']}.")
    if frames:
        error.add_note(f"{_TRACEBACK}{frames}")
    return error, Timeout(message) if name == "TimeoutException" else JobError()
