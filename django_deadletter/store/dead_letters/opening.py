"""What a job's ending does to its history, its dead letter and the replay that released it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from django.db.models import Count, F, QuerySet
from django.db.models.functions import Now
from msgspec.structs import asdict

from ...core.conf import config
from ...core.records import Ending, Outcome
from ...models import Attempt, DeadLetter, Effect, FailureGroup, ReplayItem
from ...models.deadletter import stack_signature
from .. import alerts, counters, db, journals
from ..db import ATTEMPT, JOB, LETTER
from ..sets import in_state
from ..transitions import Moved

_ATTEMPT_OUTCOMES = {
    Ending.RETRY: Attempt.Outcome.RETRIED,
    Ending.SUSPECT: Attempt.Outcome.SUSPECT,
    Ending.SKIP: Attempt.Outcome.SKIPPED,
    Ending.CANCEL: Attempt.Outcome.CANCELLED,
    Ending.DIE: Attempt.Outcome.DEAD,
}
# The fields of a `Failure` that its dead letter and its group repeat.
_SUMMARY = dict.fromkeys(
    ("category", "reason", "error_type", "fingerprint", "code_version"), "text"
)
_summary = attrgetter(*_SUMMARY)


def join_stored_groups(deaths: Sequence[Outcome], jobs: Mapping[int, Moved]) -> None:
    """Give each death the fingerprint of the group that has its stack's signature, if one has."""
    signed = []
    for death in deaths:
        if failure := death.failure:
            stack = failure.category, failure.error_type, failure.traceback
            if signature := stack_signature(jobs[death.id].task, *stack):
                signed.append((failure, signature))
    if signed:
        groups = FailureGroup.objects.filter(signature__in={signature for _, signature in signed})
        stored = dict(groups.order_by("last_seen_at").values_list("signature", "fingerprint"))
        for failure, signature in signed:
            failure.fingerprint = stored.get(signature, failure.fingerprint)


def add_history(outcomes: Sequence[Outcome]) -> None:
    """Write an `Attempt` for each of these outcomes that has a failure."""
    rows = [
        {**asdict(outcome.failure), "id": outcome.id, "outcome": kind.value, "log": outcome.log}
        for outcome in outcomes
        if outcome.failure and (kind := _ATTEMPT_OUTCOMES.get(outcome.ending))
    ]
    if not rows:
        return
    sql = db.dialect()
    details = dict.fromkeys(("outcome", "message", "causes", "traceback", "log"), "text")
    db.query(
        f"""INSERT INTO {ATTEMPT} (job_id, number, started_at, finished_at, worker, outcome,
                category, reason, error_type, fingerprint, code_version,
                message, causes, traceback, log)
            SELECT job.id, job.attempts, job.attempted_at, {sql.now}, job.worker, v.outcome,
                v.category, v.reason, v.error_type, v.fingerprint, v.code_version,
                v.message, v.causes, v.traceback, nullif(v.log, '')
            FROM {sql.rows(id="bigint", **_SUMMARY, **details)}
            JOIN {JOB} AS job ON {db.by_id("job")}""",
        rows=rows,
    )


def open_for(deaths: Sequence[Outcome], moved: Sequence[Moved]) -> None:
    """Write the dead letters of jobs that have just died, or reopen the ones they have."""
    rows = [
        dict(zip(_SUMMARY, _summary(o.failure), strict=True), id=o.id, owner=o.owner)
        for o in deaths
        if o.failure
    ]
    if not rows:
        return
    if replayed := [job.id for job in moved if job.replays]:
        _end_replay([death.id for death in deaths if death.is_cancelled], "cancelled")
        fingerprints = {row["id"]: row["fingerprint"] for row in rows}
        before = DeadLetter.objects.filter(job_id__in=replayed).values_list("job_id", "fingerprint")
        _end_replay([id for id, old in before if fingerprints[id] == old], "failed_same")
        _end_replay(replayed, "failed_new")

    _add_to_groups(rows)
    journals.disown([job.id for job in moved if not (job.has_effects or job.key_digest)])
    if owners := [journals.owner_of(job) for job in moved if job.has_effects or job.key_digest]:
        Effect.objects.filter(owner__in=owners, has_dead_job=False).update(has_dead_job=True)
    alerts.add_deaths([(job.id, job.attempts) for job in moved])
    _write_letters(rows)


def _write_letters(rows: list[dict[str, Any]]) -> None:
    sql = db.dialect()
    db.query(
        f"""INSERT INTO {LETTER} (job_id, state, environment,
                task, queue, source, idempotency_key, key_digest, key_scope,
                owner, category, reason, error_type, fingerprint, code_version)
            SELECT job.id, 'open', %(environment)s,
                job.task, job.queue, job.source, job.idempotency_key, job.key_digest, job.key_scope,
                v.owner, v.category, v.reason, v.error_type, v.fingerprint, v.code_version
            FROM {sql.rows(id="bigint", owner="text", **_SUMMARY)}
            JOIN {JOB} AS job ON {db.by_id("job")} WHERE true ORDER BY job.id
            ON CONFLICT (job_id) DO UPDATE SET state = 'open', revision = {LETTER}.revision + 1,
                died_at = {sql.now}, state_changed_at = {sql.now},
                environment = excluded.environment, task = excluded.task, queue = excluded.queue,
                source = excluded.source, idempotency_key = excluded.idempotency_key,
                key_digest = excluded.key_digest, key_scope = excluded.key_scope,
                category = excluded.category, reason = excluded.reason,
                error_type = excluded.error_type, fingerprint = excluded.fingerprint,
                code_version = excluded.code_version""",
        {"environment": config().environment},
        rows,
    )


def _add_to_groups(rows: list[dict[str, Any]]) -> None:
    """
    Count deaths in their failure groups.

    Call it before their dead letters are written, while a cleared group still has none open.
    """
    sql = db.dialect()
    deaths = Counter(row["fingerprint"] for row in rows)
    latest = {row["fingerprint"]: row for row in rows}
    table = FailureGroup._meta.db_table
    # The groups are locked first, so that the update sees the dead letters of whoever had the lock.
    known = FailureGroup.objects.filter(pk__in=latest).order_by("pk").select_for_update()
    db.query(
        f"""UPDATE {table} SET regressed_at = {sql.now}
            WHERE fingerprint IN (SELECT name FROM {sql.rows(name="text")}) AND NOT EXISTS (
                SELECT 1 FROM {LETTER}
                WHERE fingerprint = {table}.fingerprint AND state IN ('open', 'replaying')
            )""",
        rows=[{"name": name} for name in known.values_list("pk", flat=True)],
    )
    db.query(
        f"""INSERT INTO {table}
                (fingerprint, task, category, error_type, reason, owner, first_code_version, deaths)
            SELECT v.fingerprint, job.task, v.category, v.error_type, v.reason, v.owner,
                v.code_version, v.deaths
            FROM {sql.rows(id="bigint", deaths="bigint", owner="text", **_SUMMARY)}
            JOIN {JOB} AS job ON {db.by_id("job")} WHERE true ORDER BY v.fingerprint
            ON CONFLICT (fingerprint) DO UPDATE SET deaths = {table}.deaths + excluded.deaths,
                reason = excluded.reason, owner = excluded.owner, last_seen_at = {sql.now}""",
        rows=[{**row, "deaths": deaths[name]} for name, row in latest.items()],
    )


def resolve(moved: Sequence[Moved]) -> None:
    """Close the dead letters of replayed jobs that succeeded or were skipped."""
    if replayed := [job.id for job in moved if job.replays]:
        _end_replay(replayed, "succeeded")
        DeadLetter.objects.filter(job_id__in=replayed).update(
            state=DeadLetter.State.RESOLVED, revision=F("revision") + 1, state_changed_at=Now()
        )


def note_retries(moved: Sequence[Moved]) -> None:
    """Mark the replay items whose jobs are retried, so that a canary's failure counts at once."""
    if replayed := [job.id for job in moved if job.replays]:
        _released(replayed).update(was_retried=True)


def end_items(items: QuerySet[ReplayItem], state: str, **fields: Any) -> None:
    """End replay items and count them. The caller has locked their replay or their jobs."""
    if by_task := list(items.values_list("task").annotate(count=Count("*"))):
        items.update(state=state, **fields)
        counters.add({("replay_outcomes", task, str(state)): count for task, count in by_task})


def _end_replay(job_ids: Sequence[int], state: str) -> None:
    end_items(_released(job_ids), state)


def _released(job_ids: Sequence[int]) -> QuerySet[ReplayItem]:
    letters = DeadLetter.objects.filter(job_id__in=job_ids)
    return in_state(ReplayItem.objects.filter(letter__in=letters), "released")
