"""
The gate: one job at a time holds a key, from its first claim until it ends.

All of it runs inside the caller's transaction. Locks are taken on a job first, then on its keys
in sorted order, then on the jobs that wait for them.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from django.db.models import Exists, OuterRef

from ..models import Job, Key
from ..models.job import TERMINAL
from ..records import Claim
from . import db, letters, tallies, transitions, wakeups
from .db import JOB, KEY
from .transitions import Moved

DUPLICATE = "duplicate"
# The most jobs woken for one key at a time. Maintenance wakes the rest.
_WAKE_LIMIT = 1000


def admit(claims: Sequence[Claim]) -> tuple[list[Claim], list[Claim]]:
    """Returns the claims that may run and those skipped as duplicates. The rest are blocked."""
    wanted = {(c.key_digest, task) for c in claims if c.key_digest for task in c.key_scope.split()}
    if not wanted:
        return list(claims), []
    Key.objects.bulk_create(
        [Key(digest=digest, task=task) for digest, task in sorted(wanted)], ignore_conflicts=True
    )
    locked = {(key.digest, key.task): key for key in _lock({digest for digest, _ in wanted})}

    admitted, duplicates, skips, blocks, taken = [], [], [], [], []
    for claim in claims:
        keys = [locked[claim.key_digest, task] for task in claim.key_scope.split()]
        row = {"id": claim.id, "token": claim.token}
        if done := next((key for key in keys if key.succeeded_by), None):
            duplicates.append(claim)
            skips.append({**row, "reason": DUPLICATE, "original": done.succeeded_by})
        elif busy := next((key for key in keys if key.held_by not in (None, claim.id)), None):
            blocks.append({**row, "reason": "another job holds its key", "key_id": busy.pk})
        else:
            admitted.append(claim)
            for key in keys:
                key.held_by = claim.id
                taken.append({"id": key.pk, "job": claim.id})

    sql = db.dialect()
    db.query(
        f"""UPDATE {KEY} SET held_by = v.job, used_at = {sql.now}
            FROM {sql.rows(id="bigint", job="bigint")} WHERE {KEY}.id = v.id""",
        rows=taken,
    )
    transitions.apply(transitions.BLOCK, blocks)
    letters.resolve(transitions.apply(transitions.SKIP_DUPLICATE, skips))
    counts = Counter(("finished", claim.queue, "skipped") for claim in duplicates)
    tallies.add(counts + Counter(("skipped", claim.task, DUPLICATE) for claim in duplicates))
    return admitted, duplicates


def release(ended: Sequence[Moved], succeeded: Collection[int]) -> None:
    """Free the keys of jobs that have ended, and wake the jobs behind them."""
    keyed = [job for job in ended if job.key_digest]
    if not keyed:
        return
    ids = {job.id for job in keyed}
    keys = [key for key in _lock({job.key_digest for job in keyed}) if key.held_by in ids]
    sql = db.dialect()
    db.query(
        f"""UPDATE {KEY} SET held_by = NULL, succeeded_by = v.job, used_at = {sql.now}
            FROM {sql.rows(id="bigint", job="bigint")} WHERE {KEY}.id = v.id""",
        rows=[{"id": k.pk, "job": k.held_by if k.held_by in succeeded else None} for k in keys],
    )
    _wake([key.pk for key in keys])


def forgotten_keys(queues: Collection[str] = ()) -> list[int]:
    """Keys that jobs wait for though no unfinished job holds them, such as a deleted job's."""
    rows = db.query(
        f"""SELECT DISTINCT blocked_on FROM {JOB} AS waiting
            WHERE state = 'blocked' AND {db.in_queues(queues)} AND NOT EXISTS (
                SELECT 1 FROM {KEY} JOIN {JOB} AS holder ON holder.id = held_by
                WHERE {KEY}.id = waiting.blocked_on AND holder.state NOT IN {TERMINAL}
            ) LIMIT {_WAKE_LIMIT}""",
        rows=db.queue_rows(queues),
    )
    return [key_id for (key_id,) in rows]


def wake_forgotten() -> int:
    if not (key_ids := forgotten_keys()):
        return 0
    with db.transaction():
        keys = Key.objects.filter(pk__in=key_ids)
        _lock(set(keys.values_list("digest", flat=True)))
        holder = Job.objects.filter(pk=OuterRef("held_by")).exclude(state__in=TERMINAL)
        keys.filter(~Exists(holder)).update(held_by=None)
        return _wake(key_ids)


def _lock(digests: Collection[str]) -> list[Key]:
    return list(Key.objects.filter(digest__in=digests).order_by("id").select_for_update())


def _wake(key_ids: Collection[int]) -> int:
    """Wake the next job for a free key, and all the duplicates for one that has succeeded."""
    blocked = Job.objects.filter(state=Job.State.BLOCKED)
    waiting = blocked.filter(blocked_on__in=key_ids).values_list("blocked_on", flat=True)
    waited_for = [key_id for key_id in waiting.distinct() if key_id]
    if not waited_for:
        return 0
    done = Key.objects.filter(pk__in=waited_for, succeeded_by__isnull=False)
    limits = dict.fromkeys(waited_for, 1) | {key.pk: _WAKE_LIMIT for key in done}
    ids: list[int] = []
    # A claim may hold one of these rows while it waits for our key. Maintenance wakes those.
    blocked = blocked.select_for_update(skip_locked=True, no_key=True)
    for key_id, limit in limits.items():
        ids += blocked.filter(blocked_on=key_id).order_by("id").values_list("pk", flat=True)[:limit]
    wakeups.send_on_commit()
    return len(transitions.apply_to_ids(transitions.UNBLOCK, ids))
