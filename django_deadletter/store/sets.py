"""Moving any number of ids into and out of the database, each set as one value."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from django.core.exceptions import EmptyResultSet
from django.db.models import F, Lookup, QuerySet, TextField, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import Concat
from django.db.models.lookups import Exact

from ..models.base import M
from . import db


def id_set(ids: Iterable[int]) -> RawSQL:
    """The right-hand side of an `__in` lookup. SQLite limits a statement's parameters."""
    listed = ",".join(map(str, ids))
    if db.dialect() is db.POSTGRES:
        # The planner knows the length of an array, and only guesses that of a JSON list.
        return RawSQL("SELECT unnest(CAST(%s AS bigint[]))", [f"{{{listed}}}"])
    return RawSQL("SELECT value FROM json_each(%s)", [f"[{listed}]"])


def with_ids(rows: QuerySet[M], ids: Iterable[int]) -> QuerySet[M]:
    """On PostgreSQL it is one scan, where `id_set` is an index lookup for each id."""
    listed = id_set(ids)
    if db.dialect() is db.POSTGRES:
        return rows.filter(_AnyOf(F("pk"), listed.params[0]))
    return rows.filter(pk__in=listed)


class _AnyOf(Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        return f"{column} = ANY(CAST(%s AS bigint[]))", (*params, self.rhs)


def in_state(rows: QuerySet[M], state: str) -> QuerySet[M]:
    """
    For rows chosen by id. It keeps the planner off the state's index.

    After an outage or a bulk replay it believes that state to be rare, and would then go through
    all the ids once for each row.
    """
    plain = Concat("state", Value(""), output_field=TextField())
    return rows.filter(Exact(plain, state))


def grouped(
    rows: QuerySet[Any], by: str, numbers: Sequence[str], join: str = "", having: str = "true"
) -> Iterator[tuple[Any, ...]]:
    """
    Each group's values of `by`, and then an iterator over the `numbers` of its rows, as tuples.

    The SQL calls `rows` "chosen". Thousands of rows in one value cost Python next to nothing.
    """
    try:
        inner, params = rows.order_by().query.get_compiler(rows.db).as_sql()
    except EmptyResultSet:
        return
    aggregate = "string_agg" if db.dialect() is db.POSTGRES else "group_concat"
    listed = " || ',' || ".join(f"CAST({number} AS text)" for number in numbers)
    with db.connection().cursor() as cursor:
        cursor.execute(
            f"""SELECT {by}, {aggregate}({listed}, ',') FROM ({inner}) AS chosen {join}
                GROUP BY {by} HAVING {having}""",
            params,
        )
        groups = cursor.fetchall()
    for *values, text in groups:
        flat = iter(msgspec.json.decode(f"[{text}]"))
        yield *values, zip(*[flat] * len(numbers), strict=True)
