"""The writes of a journal's steps and waits. Those of its effects are in `effects`."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now

from ..core.records import Claim
from ..errors import Category
from ..models import DeadLetter, Effect
from . import db, effects, jobs, journals, key_uses
from .db import EFFECT, EVENT, JOB, KEY, POSTGRES, Dialect
from .plans import PlanWhileLarge
from .sets import id_set

State = Effect.State

_GIVEN = ("kind", "state", "name", "name_digest", "named_by", "result", "event", "event_name")
# There is one for the statement that writes a key's use, and one for the statement that does not.
_plans = {True: PlanWhileLarge(JOB, EFFECT, KEY), False: PlanWhileLarge(JOB, EFFECT)}


class Deadline(NamedTuple):
    """When a wait ends: so many seconds after it is first met, or at a time, or never."""

    seconds: float | None = None
    at: float | None = None


def add(claim: Claim, entry: Effect, deadline: Deadline, key_use: str, is_unread: bool) -> bool:
    """
    Write a new entry in the caller's transaction, or raise `ClaimLost`.

    Return False if the caller has to roll back, read the journal and decide again: the entry is
    there already, or the journal `is_unread` and has others.
    """
    sql = db.dialect()
    if not is_unread and journals.may_find_stale(claim):
        journals.disown([claim.id])
    params = {name: getattr(entry, name) for name in _GIVEN} | deadline._asdict()
    params |= {"id": claim.id, "token": claim.token, "owner": journals.owner_of(claim)}
    params |= {"key_use": key_use, "is_unread": is_unread}
    if sql is POSTGRES:
        rows = _plans[bool(key_use)].query(_add_sql(bool(key_use)), params, None)
    else:
        with db.transaction():
            _fence(claim, key_use)
            rows = db.query(f"{_insert_sql(sql, f'{JOB} WHERE id = %(id)s')} RETURNING id", params)
    if rows:
        entry.pk, entry.job_id, claim.has_effects = rows[0][0], claim.id, True
    elif not is_unread:
        _fence(claim, "")
    return bool(rows)


def complete(claim: Claim, entry: Effect, deadline: Deadline, key_use: str) -> bool:
    """Do what `add` does for a step or a gather that is stored as not performed."""
    sql = db.dialect()
    _fence(claim, key_use)
    changed = db.query(
        f"""UPDATE {EFFECT} SET kind = %(kind)s, state = %(state)s, result = %(result)s,
                named_by = %(named_by)s, refusal = '', accepts_dead = %(accepts_dead)s,
                due_at = {_due_sql(sql)},
                job_id = %(job)s, token = %(token)s, state_changed_at = {sql.now}
            WHERE id = %(id)s AND state = 'not_performed' RETURNING due_at""",
        {name: getattr(entry, name) for name in (*_GIVEN, "accepts_dead")}
        | {"id": entry.pk, "job": claim.id, "token": claim.token, **deadline._asdict()},
    )
    if changed:
        entry.due_at, entry.job_id, claim.has_effects = changed[0][0], claim.id, True
    return bool(changed)


def _fence(claim: Claim, key_use: str) -> None:
    jobs.update_held(claim, has_effects=True)
    if key_use:
        key_uses.write_for(claim, key_use)


def _due_sql(sql: Dialect) -> str:
    return f"coalesce(CAST(%(at)s AS float8), {sql.epoch(sql.now)} + CAST(%(seconds)s AS float8))"


def _insert_sql(sql: Dialect, job: str) -> str:
    given = ", ".join(f"CAST(%({name})s AS text)" for name in (*_GIVEN, "owner"))
    return f"""INSERT INTO {EFFECT} ({", ".join(_GIVEN)}, owner, due_at, key, can_settle_itself,
            job_id, token, task, idempotency_key)
        SELECT {given}, {_due_sql(sql)}, '', false, id, token, task, idempotency_key FROM {job}
        ON CONFLICT DO NOTHING"""


@cache
def _add_sql(has_key_use: bool) -> str:
    """Return `add` as one statement. It locks the job and then its keys, as the gate does."""
    used = f""", used AS (
        UPDATE {KEY} SET arguments = %(key_use)s FROM held
        WHERE digest = CAST(%(owner)s AS text) AND {KEY}.task = ANY(string_to_array(key_scope, ' '))
    )"""
    return f"""WITH held AS (
            UPDATE {JOB} SET has_effects = true
            WHERE id = %(id)s AND token = %(token)s AND state || '' = 'running'
                AND NOT (%(is_unread)s AND EXISTS (
                    SELECT FROM {EFFECT}
                    WHERE owner = CAST(%(owner)s AS text) AND token <> %(token)s
                ))
            RETURNING id, token, task, idempotency_key, key_scope
        ){used if has_key_use else ""}
        {_insert_sql(POSTGRES, "held")}
        RETURNING {_plans[has_key_use].size_sql}, id"""


def resume(claim: Claim, entry: Effect, deadline: Deadline) -> None:
    """Take over a stored wait, with what the running code says of it. Its deadline stays if set."""
    with db.transaction():
        _fence(claim, "")
        db.query(
            f"""UPDATE {EFFECT} SET job_id = %(job)s, event = %(event)s,
                    event_name = %(event_name)s, accepts_dead = %(accepts_dead)s,
                    due_at = coalesce(due_at, {_due_sql(db.dialect())})
                WHERE id = %(id)s AND state = 'waiting'""",
            {name: getattr(entry, name) for name in ("id", "event", "event_name", "accepts_dead")}
            | {"job": claim.id, **deadline._asdict()},
        )
    entry.job_id, claim.has_effects = claim.id, True


def end_if_over(entry: Effect) -> None:
    """End a sleep or a wait for an event, in the database and in `entry`, if it is over."""
    sql = db.dialect()
    in_time = f"""FROM {EVENT} WHERE digest = {EFFECT}.event
        AND {sql.epoch("sent_at")} <= {EFFECT}.due_at"""
    # If a crash undoes "done", the next run comes to the same. An event may yet overtake an expiry.
    is_alone = sql is POSTGRES and db.connection().get_autocommit()
    no_wait = f"CASE state WHEN 'done' THEN {effects.NO_WAIT_FOR_DISK} END" if is_alone else 1
    ended = db.query(
        f"""UPDATE {EFFECT} SET state_changed_at = {sql.now},
                state = CASE WHEN event IS NULL OR EXISTS (SELECT 1 {in_time})
                    THEN 'done' ELSE 'expired' END,
                result = coalesce((SELECT value {in_time}), 'null')
            WHERE id = %(id)s AND state || '' = 'waiting'
                AND (due_at <= {sql.epoch(sql.now)} OR EXISTS (SELECT 1 {in_time}))
            RETURNING state, result, {no_wait}""",
        {"id": entry.pk},
        prepare=db.Prepare.IF_DEDICATED,
    )
    if ended:
        entry.state, entry.result, _ = ended[0]


def end(entry: Effect, state: State, result: str = "") -> None:
    """End a gather's wait, and read into `entry` how it has ended. Another attempt may be first."""
    stored = Effect.objects.filter(pk=entry.pk)
    stored.filter(state=State.WAITING).update(state=state, result=result, state_changed_at=Now())
    entry.state, entry.result = stored.values_list("state", "result").get()


def reopenable(job_ids: Collection[int]) -> QuerySet[Effect]:
    """Return the waits that these dead jobs died of, unless an entry has begun afterwards."""
    letters = DeadLetter.objects.filter(job_id__in=id_set(job_ids), category=Category.WAIT_EXPIRED)
    if not (died := list(letters.values_list("job_id", "key_digest", "task", "key_scope"))):
        return Effect.objects.none()
    tasks = {digest or f"job:{pk}": {task, *scope.split()} for pk, digest, task, scope in died}
    later = Effect.objects.filter(
        Q(pk__gt=OuterRef("pk")) | Q(state_changed_at__gt=OuterRef("state_changed_at")),
        owner=OuterRef("owner"),
        task=OuterRef("task"),
    )
    expired = Effect.objects.filter(~Exists(later), owner__in=tasks, state=State.EXPIRED)
    found = expired.values_list("pk", "owner", "task")
    return Effect.objects.filter(
        pk__in=id_set(pk for pk, owner, task in found if task in tasks[owner])
    )


def reopen(job_ids: Collection[int]) -> None:
    """Let these jobs, which are being replayed, wait again with a new deadline."""
    reopenable(job_ids).update(state=State.WAITING, due_at=None, result="", state_changed_at=Now())
