"""Keeping the plan of a look-up by id on a project's connection, whose settings are not ours."""

from collections.abc import Mapping
from typing import Any

from . import db
from .db import Prepare

# From this size on, the planner prefers an index whatever its statistics say.
_LARGE_BYTES = 256 * 1024


class PlanWhileLarge:
    """
    Prepares a statement only while its tables are large.

    A plan that is made for a small table reads all of it, and would go on to do so as it grows.
    """

    def __init__(self, *tables: str) -> None:
        # This has to be the statement's first column.
        self.size_sql = f"least({', '.join(map(_size_of, tables))})"
        self._is_large = False
        self._generation = 0

    def query(self, sql: str, params: Mapping[str, Any], rows: Any) -> list[Any]:
        """Run the statement, and return its rows without the size."""
        prepare = Prepare.ALWAYS if self._is_large else None
        found = db.query(f"{sql} /* {self._generation} */", params, rows, prepare)
        self._is_large = bool(found) and found[0][0] >= _LARGE_BYTES
        if prepare and not self._is_large:
            # The server may have just planned it again. Another text will get another plan.
            self._generation += 1
        return [row[1:] for row in found]


def _size_of(table: str) -> str:
    return f"pg_relation_size('{table}')"
