"""The writes behind an erasure. They run in the caller's transaction."""

import json
import re
from typing import Any

import msgspec
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Now

from ...models import (
    Attempt,
    AuditEvent,
    CounterBatch,
    DeadLetter,
    Effect,
    EffectTag,
    Event,
    FailureGroup,
    Job,
    JobProgress,
    Key,
    Tag,
)
from ...models.key import BREAKERS
from ...payloads.arguments import Arguments
from ...policy.effect_names.literals import Naming
from .. import counters, db, journals, key_uses
from ..gate import DUPLICATE

ERASED = "[erased]"
_EMPTIED = (
    *("original_payload", "secrets", "original_secrets", "metadata", "checkpoint", "result"),
    *("idempotency_key", "ordering_key", "concurrency_key", "fair_key"),
)


def lock(job_id: int) -> None:
    """Lock a job's dead letter and then the job, in the order that replays and pruning use."""
    for rows in DeadLetter.objects.filter(job=job_id), Job.objects.filter(pk=job_id):
        list(rows.select_for_update(no_key=True).values_list("pk"))


def edits(job_id: int) -> QuerySet[AuditEvent]:
    """Return the audit entries of the edits of a job's arguments."""
    return AuditEvent.objects.filter(subjects__job_id=job_id, action=AuditEvent.Action.EDIT)


def erase(job: Job) -> None:
    """Erase a job's data wherever it is stored. Digests stay, so its key still counts as used."""
    history = Attempt.objects.filter(job=job)
    reasons, fingerprints = history.values("reason"), history.values("fingerprint")
    # A breaker and a failure group quote their latest failure, which may be another job's.
    shared = Q(paused_at__isnull=False, kind__in=[Key.Kind.SERVICE_LIMIT, *BREAKERS])
    Key.objects.filter(Q(digest=job.limit_digest) | shared, note__in=reasons).update(note=ERASED)
    if job.key_digest:
        is_undone = journals.of_job(job).filter(undo_job__isnull=False).exists()
        key_uses.write_for(job, key_uses.UNKNOWN if is_undone else "")
    FailureGroup.objects.filter(pk__in=fingerprints, reason__in=reasons).update(reason=ERASED)
    _erase_counter_labels(job, {*history.values_list("reason", flat=True), job.reason})
    history.update(reason=ERASED, message="", causes="", traceback="", log=None)
    DeadLetter.objects.filter(job=job).update(
        reason=ERASED, idempotency_key="", revision=F("revision") + 1
    )
    Tag.objects.filter(job=job).delete()
    JobProgress.objects.filter(pk=job.pk).delete()
    Job.objects.filter(pk=job.pk).update(
        **dict.fromkeys(_EMPTIED, ""),
        payload=Arguments([], {}).dump()[0],
        reason=ERASED if job.reason and not job.duplicate_of else job.reason,
        **dict.fromkeys(("envelope", "log", "request", "request_id")),
        erased_at=Now(),
    )
    for event in edits(job.pk):
        changes = [
            # A path into an argument may itself be data, such as an address that is a key.
            {"field": re.split(r"[.\[]", change["field"])[0], "old": ERASED, "new": ERASED}
            for change in event.details.get("changes", ())
        ]
        _rewrite(event, changes=changes)


def erase_journal(job: Job, entries: QuerySet[Effect]) -> None:
    """Erase the data in a job's entries. Their digests and states stay, so none is repeated."""
    Event.objects.filter(digest__in=entries.values("event")).update(value="")
    EffectTag.objects.filter(effect__in=entries).delete()
    # The result of a sleep or a gather is ours: nothing, or counts.
    entries.exclude(kind__in=[Effect.Kind.SLEEP, Effect.Kind.GATHER]).update(result="")
    entries.update(idempotency_key="", note="", successor="")
    found, new_names = list(entries.only("name", "named_by", "event_name")), {}
    for entry in found:
        old, entry.name = entry.name, _without_data(entry)
        new_names[old] = entry.name
        entry.event_name = entry.event_name and entry.name
    Effect.objects.bulk_update(found, ["name", "event_name"], batch_size=200)
    answers = AuditEvent.objects.filter(subjects__job_id=job.pk, action=AuditEvent.Action.SETTLE)
    for event in answers:
        if name := new_names.get(event.details.get("effect", "")):
            _rewrite(event, effect=name)


def _without_data(entry: Effect) -> str:
    """Return what the code is known to have given of an entry's name. The rest may be data."""
    parts = msgspec.json.decode(entry.named_by, type=Naming).literal if entry.named_by else ()
    if entry.name == "".join(parts):
        return entry.name
    # The id keeps the names apart, because a person settles an effect by its name.
    return f"{'…'.join(parts)} {ERASED} #{entry.pk}".lstrip()


def _rewrite(event: AuditEvent, **details: Any) -> None:
    # This is raw SQL, because the model refuses every change.
    db.query(
        f"UPDATE {AuditEvent._meta.db_table} SET details = %(details)s WHERE id = %(id)s",
        {"id": event.pk, "details": json.dumps(event.details | details)},
    )


def _erase_counter_labels(job: Job, reasons: set[str]) -> None:
    """Remove the job's short reasons from counters' labels, unless another job has them too."""
    others = Job.objects.filter(task=job.task).exclude(pk=job.pk)
    series = {
        series
        for series in counters.totals()
        if series[0] in ("skipped", "dead_letters")
        and series[1] == job.task
        and series[-1] not in (counters.OTHER, DUPLICATE, "")
        and any(reason.startswith(series[-1]) for reason in reasons)
        and not others.filter(reason__startswith=series[-1]).exists()
    }
    if not series:
        return
    # The rows are locked in the order in which a fold locks them.
    for batch in CounterBatch.objects.order_by("pk").select_for_update():
        counts = json.loads(batch.counts)
        if found := [count for count in counts if tuple(count[:-1]) in series]:
            for count in found:
                count[-2] = counters.OTHER
            CounterBatch.objects.filter(pk=batch.pk).update(counts=json.dumps(counts))
