"""Creating, locking and saving the rows of keys."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache

from msgspec.json import decode
from msgspec.structs import replace

from ...policy.keys import flow_digest
from .. import db
from ..db import KEY, Dialect, Prepare
from .rules import BY_KIND, KeyRow, LockedKey

# A key's digest, task and kind.
KeyName = tuple[str, str, str]
# Each key with its row as it is stored, by the row's id.
_Found = dict[int, tuple[LockedKey, KeyRow]]


@lru_cache(1000)
def named(kind: str, name: str) -> KeyName:
    """Return the one key of this kind that a task, a queue or a service has."""
    return flow_digest(kind, name, ""), name, str(kind)


@contextmanager
def lock(
    digests: Collection[str] = (), needed: Mapping[KeyName, list[int]] | None = None
) -> Iterator[tuple[list[LockedKey], float]]:
    """
    Lock keys, and yield them with the database's time. Save those that have changed at the end.

    The others are not written, because an update would disturb the transactions of atomic handlers.

    The keys in `needed` are created if they are missing. Each is given with the holders that it
    will probably end up with, so that a new key is usually written only once.
    """
    found: _Found = {}
    now = _create(needed, found) if needed else None
    if needed and len(found) < len(needed):
        new = {(key.digest, key.task) for key, _ in found.values()}
        digests = [*digests, *(digest for digest, task, _ in needed if (digest, task) not in new)]
    if digests:
        now = _lock(digests, found) or now
    yield [key for key, _ in found.values()], now or db.now()
    if changed := [key.row for key, stored in found.values() if key.row != stored]:
        db.query(_save_sql(db.dialect()), rows=changed, prepare=Prepare.IF_DEDICATED)


def _create(needed: Mapping[KeyName, list[int]], found: _Found) -> float | None:
    """Insert the missing keys, which also locks them. The rules get them with no holders."""
    rows = [
        {"digest": name[0], "task": name[1], "kind": name[2], "holders": needed[name]}
        for name in sorted(needed)
    ]
    created = db.query(_create_sql(db.dialect()), rows=rows, prepare=Prepare.ALWAYS)
    for pk, digest, task, kind, _ in created:
        stored = KeyRow(pk, needed[digest, task, kind])
        found[pk] = BY_KIND[kind](digest, task, KeyRow(pk)), stored
    return created[-1][-1] if created else None


def _lock(digests: Collection[str], found: _Found) -> float | None:
    rows = [{"digest": digest} for digest in digests]
    locked = db.query(_lock_sql(db.dialect()), rows=rows, prepare=Prepare.IF_DEDICATED)
    for _, kind, digest, task, stored_use, pk, holders, starts, *rest in locked:
        if pk not in found:
            row = KeyRow(pk, decode(holders), decode(starts), *rest)
            found[pk] = BY_KIND[kind](digest, task, row, stored_use), replace(row)
    return locked[-1][0] if locked else None


@cache
def _create_sql(sql: Dialect) -> str:
    return f"""INSERT INTO {KEY} (digest, task, kind, holders, starts)
        SELECT digest, task, kind, holders, '[]'
        FROM {sql.rows(digest="text", task="text", kind="text", holders="jsonb")} WHERE true
        ON CONFLICT DO NOTHING RETURNING id, digest, task, kind, {sql.epoch(sql.clock)}"""


@cache
def _lock_sql(sql: Dialect) -> str:
    # The outer query reads the clock after any wait for the lock. `+ 0` keeps the planner from
    # reading the whole table in the order of its ids.
    return f"""SELECT {sql.epoch(sql.clock)}, locked.* FROM (
            SELECT kind, digest, task,
                CASE WHEN arguments = '' THEN NULL WHEN succeeded_by IS NULL THEN ''
                    ELSE arguments END,
                id, CAST(holders AS text), CAST(starts AS text), succeeded_by, last_job,
                limits, limits_at, failures, paused_at, paused_until, note, check_at,
                breaker, last_turn
            FROM {KEY} WHERE digest {sql.among(f"SELECT digest FROM {sql.rows(digest='text')}")}
            ORDER BY id + 0 {sql.for_update}
        ) AS locked"""


@cache
def _save_sql(sql: Dialect) -> str:
    rows = sql.rows(
        **dict.fromkeys(("id", "succeeded_by", "last_job", "failures"), "bigint"),
        **dict.fromkeys(("limits_at", "paused_at", "paused_until", "check_at"), "float8"),
        **dict.fromkeys(("limits", "note", "breaker", "last_turn", "new_use"), "text"),
        **dict.fromkeys(("holders", "starts"), "jsonb"),
    )
    # A `KeyRow` leaves out the fields that have their defaults.
    return f"""UPDATE {KEY} SET used_at = {sql.now}, check_at = v.check_at,
            holders = coalesce(v.holders, '[]'), starts = coalesce(v.starts, '[]'),
            succeeded_by = v.succeeded_by, last_job = v.last_job,
            limits = coalesce(v.limits, ''), limits_at = coalesce(v.limits_at, 0),
            failures = coalesce(v.failures, 0), note = coalesce(v.note, ''),
            paused_at = v.paused_at, paused_until = v.paused_until,
            breaker = coalesce(v.breaker, ''), last_turn = coalesce(v.last_turn, ''),
            arguments = coalesce(v.new_use, arguments)
        FROM {rows} WHERE {db.by_id(KEY)}"""
