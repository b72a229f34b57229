"""The writes of effects. Each commits by itself, before or after the action."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any
from uuid import UUID

from django.db.models import F
from django.db.models.functions import Now
from django.utils.crypto import salted_hmac
from msgspec import Struct

from ..core.records import Claim
from ..models import Effect, Job
from ..payloads import encoding
from . import db, jobs, journals, key_uses
from .connections import shared
from .connections.group_commit import GroupCommit
from .db import EFFECT, JOB, KEY, Prepare

State = Effect.State

# These expressions set how their own transaction commits. A start waits for the disk even on a
# server that is set not to, and keeps a stricter setting.
NO_WAIT_FOR_DISK = "set_config('synchronous_commit', 'off', true)"
_WAIT_FOR_DISK = """CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""


@shared.borrow()
def age(effect: Effect) -> float:
    """Return the seconds since the effect's `started_at`."""
    statement = f"SELECT {db.dialect().age('started_at')} FROM {EFFECT} WHERE id = %(id)s"
    return float(db.query(statement, {"id": effect.pk})[0][0])


def begin(claim: Claim, effect: Effect, key_use: str, is_unread: bool) -> Effect | None:
    """
    Commit "started" durably for a new or a stored effect, if the claim holds.

    A `key_use` is stored with the start. Return None if the caller has to read the job's effects
    and decide again: this one has changed meanwhile, or it `is_unread` and there may be others.
    """
    is_usual = not effect.pk and db.dialect() is db.POSTGRES
    began = _start_in_one_statement(claim, effect, key_use, is_unread) if is_usual else None
    if not began and is_unread:
        return None
    began = began or _start_in_transaction(claim, effect, key_use)
    claim.has_effects = True
    return began


class _Start(Struct, gc=False):
    """A row of `_start_statement`."""

    id: int
    token: int
    owner: str
    name: str
    name_digest: str
    named_by: str
    key: str
    can_settle_itself: bool
    settles_within: float | None
    undo: str | None
    key_use: str
    # Write nothing if another claim has left an effect under this owner.
    must_be_first: bool


@cache
def _start_statement() -> str:
    """
    Return the usual start. `_start_in_transaction` deals with each row that it leaves out.

    It locks jobs and then keys in the gate's order, and skips a locked job so that no other waits.
    """
    sql = db.POSTGRES
    starts = sql.rows(
        **dict.fromkeys(("id", "token"), "bigint"),
        **dict.fromkeys(("owner", "name", "name_digest", "named_by", "key", "key_use"), "text"),
        **dict.fromkeys(("can_settle_itself", "must_be_first"), "bool"),
        settles_within="float8",
        undo="text",
    )
    copied = """token, owner, task, idempotency_key, name, name_digest, named_by, key,
        can_settle_itself, settles_within, undo"""
    return f"""
        WITH held AS MATERIALIZED (
            SELECT v.*, task, key_scope, idempotency_key, has_effects FROM {starts}, {JOB}
            WHERE {db.by_id(JOB)} AND {JOB}.token = v.token AND state || '' = 'running'
                AND NOT (must_be_first AND (
                    SELECT id FROM {EFFECT} WHERE owner = v.owner AND token <> v.token LIMIT 1
                ) IS NOT NULL)
            FOR NO KEY UPDATE OF {JOB} SKIP LOCKED
        ), keys AS MATERIALIZED (
            SELECT {KEY}.id, key_use FROM held, {KEY}
            WHERE key_use <> '' AND {sql.matches("digest", "owner")}
                AND {KEY}.task = ANY(string_to_array(key_scope, ' '))
            ORDER BY {KEY}.id + 0 FOR NO KEY UPDATE OF {KEY}
        ), used AS (
            UPDATE {KEY} SET arguments = key_use FROM keys AS v WHERE {db.by_id(KEY)}
        ), marked AS (
            UPDATE {JOB} SET has_effects = true
            WHERE id {sql.among("SELECT id FROM held WHERE NOT has_effects")}
        )
        INSERT INTO {EFFECT} (state, job_id, {copied}) SELECT 'started', id, {copied} FROM held
        ON CONFLICT DO NOTHING RETURNING key, id, {_WAIT_FOR_DISK}
    """


def _insert_starts(starts: Sequence[_Start]) -> list[int | None]:
    inserted = db.query(_start_statement(), rows=starts, prepare=Prepare.IF_DEDICATED)
    ids = {key: pk for key, pk, _ in inserted}
    return [ids.pop(start.key, None) for start in starts]


_starts = GroupCommit(_insert_starts)


def _start_in_one_statement(
    claim: Claim, effect: Effect, key_use: str, is_unread: bool
) -> Effect | None:
    start = _Start(
        claim.id,
        claim.token,
        journals.owner_of(claim),
        effect.name,
        effect.name_digest,
        effect.named_by,
        _provider_key(claim, effect),
        effect.can_settle_itself,
        effect.settles_within,
        effect.undo,
        key_use,
        must_be_first=is_unread or journals.may_find_stale(claim),
    )
    if (pk := _starts.write(start)) is None:
        return None
    effect.pk, effect.key, effect.was_in_doubt = pk, start.key, False
    return effect


@shared.borrow()
def _start_in_transaction(claim: Claim, effect: Effect, key_use: str) -> Effect | None:
    with db.transaction():
        if db.dialect() is db.POSTGRES:
            db.query(f"SELECT {_WAIT_FOR_DISK}")
        if journals.may_find_stale(claim):
            journals.disown([claim.id])
        jobs.update_held(claim, has_effects=True)
        if key_use:
            key_uses.write_for(claim, key_use)
        return _start_again(claim, effect) if effect.pk else _start_new(claim, effect)


def _start_new(claim: Claim, effect: Effect) -> Effect | None:
    label = Job.objects.values_list("idempotency_key", flat=True).get(pk=claim.id)
    new = _started_columns(claim, effect) | {"name": effect.name, "named_by": effect.named_by}
    new |= {"key": _provider_key(claim, effect), "idempotency_key": label}
    stored, is_new = Effect.objects.get_or_create(
        new, owner=journals.owner_of(claim), task=claim.task, name_digest=effect.name_digest
    )
    return stored if is_new else None


def _start_again(claim: Claim, effect: Effect) -> Effect | None:
    changes = _started_columns(claim, effect) | {
        "starts": F("starts") + 1,
        "renews_key": False,
        "state_changed_at": Now(),
        "settled_at": None,
        "note": "",
        "refusal": "",
        "named_by": effect.named_by,
    }
    if effect.state == State.NOT_PERFORMED:
        # A start that certainly did nothing does not count towards `repeat_within`.
        changes["started_at"] = Now()
        if effect.renews_key:
            effect.key, effect.was_in_doubt = _provider_key(claim, effect), False
            changes |= {"key": effect.key, "was_in_doubt": False}
    unchanged = Effect.objects.filter(pk=effect.pk, state=effect.state, token=effect.token)
    return effect if unchanged.update(**changes) else None


def _provider_key(claim: Claim, effect: Effect) -> str:
    """
    Make a UUID that nobody can predict, and that no other site or start has.

    It is derived and not random, so that a job which a restored backup brings back asks the
    provider with the key that it used before.
    """
    start = claim.id, round(claim.enqueued_at, 3), effect.name_digest, effect.key
    digest = salted_hmac("django_deadletter.provider_key", repr(start), algorithm="sha256").digest()
    return str(UUID(bytes=digest[:16], version=4))


def _started_columns(claim: Claim, effect: Effect) -> dict[str, Any]:
    return {
        "state": State.STARTED,
        "job_id": claim.id,
        "token": claim.token,
        "undo": effect.undo,
        **_settling_columns(effect),
    }


def _settling_columns(effect: Effect) -> dict[str, Any]:
    return {"can_settle_itself": effect.can_settle_itself, "settles_within": effect.settles_within}


def note_terms(effect: Effect) -> None:
    """Store whether, and for how long, the running code could settle this doubt by itself."""
    update([effect], **_settling_columns(effect))


@shared.borrow()
def update(some: Collection[Effect], **changes: object) -> None:
    """Write columns that leave the effects' state alone."""
    Effect.objects.filter(pk__in=[effect.pk for effect in some]).update(**changes)


def finish(effect: Effect, result: str, note: str, is_suspect: bool) -> None:
    """
    Record that an effect happened, over whatever a person has said of it.

    The claim does not fence this, because it is true even if the job belongs to another worker. The
    effect `is_suspect` if its function returned although every request was refused.
    """
    _finishes.write({"id": effect.pk, "result": result, "note": note, "is_suspect": is_suspect})


def _update_finished(rows: Sequence[dict[str, Any]]) -> list[None]:
    statement = _finish_statement(db.dialect(), db.connection().get_autocommit())
    db.query(statement, rows=rows, prepare=Prepare.IF_DEDICATED)
    return [None] * len(rows)


@cache
def _finish_statement(sql: db.Dialect, commits_alone: bool) -> str:
    # The commit does not wait for the disk. It survives this process, and the next durable commit
    # flushes it. If the server crashes first, the effect is in doubt until `restore_done`.
    no_wait = NO_WAIT_FOR_DISK if sql is db.POSTGRES and commits_alone else "1"
    return f"""
        UPDATE {EFFECT} SET state = 'done', result = v.result, note = v.note,
            was_in_doubt = v.is_suspect, state_changed_at = {sql.now}, settled_at = NULL
        FROM {sql.rows(id="bigint", result="text", note="text", is_suspect="bool")}
        WHERE {db.by_id(EFFECT)} AND (state <> 'done' OR settled_at IS NOT NULL)
        RETURNING {no_wait}
    """


_finishes = GroupCommit(_update_finished)


def restore_done(effect_ids: Sequence[int]) -> None:
    """
    Mark effects as done again, if a crash of the server has undone their `finish`.

    Call it as their job ends without a dead letter, because nobody would settle such a doubt.
    """
    if effect_ids:
        sql = db.dialect()
        db.query(
            f"""UPDATE {EFFECT} SET state = 'done', note = %(note)s, state_changed_at = {sql.now}
                FROM {sql.rows(id="bigint")}
                WHERE {db.by_id(EFFECT)} AND state || '' = 'started'""",
            {"note": f"{encoding.NOT_KEPT}: the database crashed"},
            [{"id": pk} for pk in effect_ids],
            Prepare.IF_DEDICATED,
        )


@shared.borrow()
def withdraw(effect: Effect, claim: Claim, renews_key: bool = False) -> None:
    """Record that this claim's start did nothing. A later claim's start is left as it is."""
    Effect.objects.filter(pk=effect.pk, state=State.STARTED, token=claim.token).update(
        state=State.NOT_PERFORMED, renews_key=renews_key, state_changed_at=Now()
    )
