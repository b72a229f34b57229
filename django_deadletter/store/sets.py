"""Any number of ids as one parameter, because SQLite limits how many a statement may have."""

from collections.abc import Iterable

from django.db.models.expressions import RawSQL

from . import db


def id_set(ids: Iterable[int]) -> RawSQL:
    """The right-hand side of an `__in` lookup."""
    listed = ",".join(map(str, ids))
    if db.dialect() is db.POSTGRES:
        # The planner knows the length of an array, and only guesses that of a JSON list.
        return RawSQL("SELECT unnest(CAST(%s AS bigint[]))", [f"{{{listed}}}"])
    return RawSQL("SELECT value FROM json_each(%s)", [f"[{listed}]"])
