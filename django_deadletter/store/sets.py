"""Sending any number of ids to the database, and reading them back, as one value."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from django.core.exceptions import EmptyResultSet
from django.db.models import (
    F,
    Lookup,
    Model,
    Q,
    QuerySet,
    TextField,
    Value,
)
from django.db.models.expressions import RawSQL
from django.db.models.functions import Concat
from django.db.models.lookups import Exact

from ..models.base import M
from . import db

_LONG_LIST = 10_000


def can_be_id(number: int) -> bool:
    """Return whether a number fits an id. The databases refuse to compare with a larger one."""
    return 0 < number < 2**63


def id_set(ids: Iterable[int]) -> RawSQL:
    """Return ids as one parameter for an `__in` lookup, since SQLite limits their number."""
    listed = msgspec.json.encode(list(ids))[1:-1].decode()
    if db.dialect() is db.POSTGRES:
        # The planner knows the length of an array, and only guesses that of a JSON list.
        return RawSQL("SELECT unnest(CAST(%s AS bigint[]))", [f"{{{listed}}}"])
    return RawSQL("SELECT value FROM json_each(%s)", [f"[{listed}]"])


def one_of(column: str, ids: Iterable[int]) -> Q:
    """
    Return the condition that a column is one of these ids.

    On PostgreSQL it takes one scan, where `id_set` takes an index lookup for each id.
    """
    listed = id_set(ids)
    if db.dialect() is db.POSTGRES:
        return Q(_AnyOf(F(column), listed.params[0]))
    return Q((f"{column}__in", listed))


class _AnyOf(Lookup):
    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        sql = f"{column} = ANY(CAST(%s AS bigint[]))"
        # COALESCE hides a long list from the planner, which would weigh each id and then scan
        # anyway.
        is_long = self.rhs.count(",") > _LONG_LIST
        return f"COALESCE({sql}, false)" if is_long else sql, (*params, self.rhs)


def in_state(rows: QuerySet[M], state: str) -> QuerySet[M]:
    """
    Filter rows that are chosen by id by their state, without using the state's index.

    After an outage or a bulk replay the planner believes that state to be rare, and would go
    through all the ids once for each row.
    """
    plain = Concat("state", Value(""), output_field=TextField())
    return rows.filter(Exact(plain, state))


def insert(model: type[Model], rows: QuerySet[Any], **columns: Any) -> None:
    """Insert a row of `model` for each of `rows`, in their ids' order, from these expressions."""
    chosen = rows.order_by("pk").values_list(*columns.values())
    select, params = chosen.query.get_compiler(rows.db).as_sql()
    with db.connection().cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {model._meta.db_table} ({', '.join(columns)}) {select}", params
        )


def ids_of(rows: QuerySet[Any], column: str = "pk") -> list[int]:
    """Return one integer column of these rows, in no order."""
    found = grouped(rows.values(number=F(column)), by=(), numbers=["number"])
    return next(found, [[]])[0]


def grouped(
    rows: QuerySet[Any],
    by: Sequence[str],
    numbers: Sequence[str],
    join: str = "",
    at_least: int = 1,
) -> Iterator[list[Any]]:
    """
    Yield each group's values of `by`, and then a list for each of `numbers`, all in one order.

    The SQL calls `rows` "chosen". Each list is read as one value, which is much quicker in Python
    than thousands of rows.
    """
    try:
        inner, params = rows.order_by().query.get_compiler(rows.db).as_sql()
    except EmptyResultSet:
        return
    aggregate = "array_agg" if db.dialect() is db.POSTGRES else "json_group_array"
    lists = [f"CAST({aggregate}({number}) AS text)" for number in numbers]
    groups = f"GROUP BY {', '.join(by)} HAVING count(*) >= {at_least}" if by else ""
    with db.connection().cursor() as cursor:
        cursor.execute(
            f"SELECT {', '.join([*by, *lists])} FROM ({inner}) AS chosen {join} {groups}", params
        )
        found = cursor.fetchall()
    for row in found:
        # Each database has its own brackets.
        texts = (f"[{text[1:-1] if text else ''}]" for text in row[len(by) :])
        yield [*row[: len(by)], *map(msgspec.json.decode, texts)]
