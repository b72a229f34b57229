"""Locking and saving keys."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from django.db.models import Q

from ...models import Key
from .. import db
from ..db import JOB, KEY

_COLUMNS = {
    "holders": "text",
    "succeeded_by": "bigint",
    "last_job": "bigint",
    "limits": "text",
    "limits_at": "float8",
    "starts": "text",
    "failures": "int",
    "paused_at": "float8",
    "paused_until": "float8",
    "note": "text",
    "check_at": "float8",
}
_JSON = ("holders", "starts")


def create(wanted: Iterable[tuple[str, str, str]]) -> None:
    """From each digest, task and kind. Those that exist are left alone."""
    new = [Key(digest=digest, task=task, kind=kind) for digest, task, kind in sorted(set(wanted))]
    Key.objects.bulk_create(new, ignore_conflicts=True)


@contextmanager
def locked(digests: Collection[str]) -> Iterator[list[Key]]:
    """Those that have changed are saved at the end. An update would disturb atomic handlers."""
    found = Key.objects.filter(digest__in=digests).defer("arguments").order_by("id")
    keys: list[Key] = list(found.annotate(has_arguments=~Q(arguments="")).select_for_update())
    before = list(map(_row, keys))
    yield keys
    if not (
        changed := [new for new, old in zip(map(_row, keys), before, strict=True) if new != old]
    ):
        return
    sql = db.dialect()
    as_json = "CAST(v.{} AS jsonb)" if sql is db.POSTGRES else "v.{}"
    changes = (
        f"{name} = {(as_json if name in _JSON else 'v.{}').format(name)}" for name in _COLUMNS
    )
    db.query(
        f"""UPDATE {KEY} SET used_at = {sql.now}, {", ".join(changes)}
            FROM {sql.rows(id="bigint", **_COLUMNS)} WHERE {db.by_id(KEY)}""",
        rows=changed,
    )


def was_used(key: Key) -> bool:
    """Whether a locked key has `arguments`, which may be large and so are not read with it."""
    return bool(vars(key)["has_arguments"])


def _row(key: Key) -> dict[str, Any]:
    row = {name: getattr(key, name) for name in ("id", *_COLUMNS)}
    return row | {name: msgspec.json.encode(row[name]).decode() for name in _JSON}


def paused_now(*kinds: Key.Kind) -> str:
    """The FROM and WHERE of the pauses of these kinds that are in force."""
    sql, listed = db.dialect(), ", ".join(f"'{kind}'" for kind in kinds)
    return f"""FROM {KEY} WHERE paused_at IS NOT NULL AND kind IN ({listed})
        AND (paused_until IS NULL OR paused_until > {sql.epoch(sql.now)})"""


def next_in_order(keys: Iterable[Key]) -> dict[str, int]:
    """For each ordering key's digest, the job whose turn it is."""
    ordering = [key for key in keys if key.kind == Key.Kind.ORDERING]
    # A holder keeps its turn, also when an earlier job commits late or is replayed.
    held = {key.digest: key.holders[0] for key in ordering if key.holders}
    if not (free := [{"digest": key.digest} for key in ordering if not key.holders]):
        return held
    first = f"""SELECT min(id) FROM {JOB}
                WHERE order_digest = v.digest AND order_digest > '' AND finished_at IS NULL"""
    rows = db.query(
        f"SELECT v.digest, ({first}) FROM {db.dialect().rows(digest='text')}", rows=free
    )
    return held | dict(rows)
