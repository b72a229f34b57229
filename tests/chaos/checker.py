"""Runs the rules in rules.sql. It knows the queue's tables, and none of its code."""

import re
from pathlib import Path

from . import plan

_TERMS = {name: value for name, value in vars(plan).items() if name.isupper()}
_FOLDER = Path(__file__).parent
_, *_parts = re.split(r"^-- rule: (.*)\n", (_FOLDER / "rules.sql").read_text(), flags=re.M)
RULES = dict(zip(_parts[::2], _parts[1::2], strict=True))


def violations(cursor, names=RULES):
    """The rows that break each rule, for the rules that are broken."""
    cursor.execute((_FOLDER / "terms.sql").read_text())
    found = {}
    for name in names:
        cursor.execute(RULES[name].format(**_TERMS))
        columns = [column.name for column in cursor.description]
        if rows := [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]:
            found[name] = rows
    return found
