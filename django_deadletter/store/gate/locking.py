"""Creating, locking and saving the rows of keys."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from django.db.models import Q

from ...models import Key
from .. import db
from ..db import KEY
from .rules import BY_KIND, LockedKey

# A key's digest, task and kind.
KeyName = tuple[str, str, str]

# The columns that the rules may change, with their types as they are sent.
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


def create_missing(names: Iterable[KeyName]) -> None:
    new = [Key(digest=digest, task=task, kind=kind) for digest, task, kind in sorted(set(names))]
    Key.objects.bulk_create(new, ignore_conflicts=True)


@contextmanager
def lock(digests: Collection[str]) -> Iterator[list[LockedKey]]:
    """
    Lock the keys with these digests, and save those that have changed when the block ends.

    The others are not written, because an update would disturb the transactions of atomic handlers.
    """
    found = Key.objects.filter(digest__in=digests).defer("arguments").order_by("id")
    rows: list[Key] = list(found.annotate(has_arguments=~Q(arguments="")).select_for_update())
    before = list(map(_values, rows))
    yield [BY_KIND[row.kind](row) for row in rows]
    if changed := [new for new, old in zip(map(_values, rows), before, strict=True) if new != old]:
        _save(changed)


def _values(row: Key) -> dict[str, Any]:
    values = {name: getattr(row, name) for name in ("id", *_COLUMNS)}
    return values | {name: msgspec.json.encode(values[name]).decode() for name in _JSON}


def _save(changed: list[dict[str, Any]]) -> None:
    sql = db.dialect()
    db.query(
        f"""UPDATE {KEY} SET used_at = {sql.now}, check_at = v.check_at,
                holders = {sql.json("v.holders")}, starts = {sql.json("v.starts")},
                succeeded_by = v.succeeded_by, last_job = v.last_job,
                limits = v.limits, limits_at = v.limits_at, failures = v.failures,
                paused_at = v.paused_at, paused_until = v.paused_until, note = v.note
            FROM {sql.rows(id="bigint", **_COLUMNS)} WHERE {db.by_id(KEY)}""",
        rows=changed,
    )
