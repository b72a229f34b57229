"""
The conditions that reach PostgreSQL's indexes of words. They only narrow a search down.

A word is a run of ASCII letters or of digits, in lower case. The expressions have to be those of
the migration that made the indexes. SQLite has none of them, and reads every row.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from django.db.models import BooleanField, F, Func, Q

from . import db

# A long text is indexed as this one word, which bounds the cost of writing it.
_LONG = "'{*}'::text[]"


def _indexed(size: str, text: str) -> str:
    letters = f"""regexp_split_to_array(lower(({text}) COLLATE "C"), '[^a-z]+')"""
    digits = f"""regexp_split_to_array(({text}) COLLATE "C", '[^0-9]+')"""
    words = f"array_remove({letters} || {digits}, '')"
    return f"(CASE WHEN {size} > 2000 THEN {_LONG} ELSE {words} END)"


_ARGUMENTS = "CASE WHEN state = 'dead' OR replays > 0 THEN payload ELSE '' END"
_OF_JOB = _indexed(
    f"octet_length(idempotency_key) + octet_length(reason) + octet_length({_ARGUMENTS})",
    f"idempotency_key || ' ' || reason || ' ' || {_ARGUMENTS}",
)
_OF_TAG = _indexed("octet_length(%(expressions)s)", "%(expressions)s")
# Other jobs are indexed once they rest, so that they pay once and not at every step of their way.
_IS_INDEXED = """state = 'dead' OR replays > 0
    OR (finished_at IS NOT NULL OR state = 'scheduled' OR state = 'waiting')
        AND (idempotency_key <> '' OR reason <> '')"""
# Each of these states has an index of its own.
_IS_ON_ITS_WAY = "state = 'queued' OR state = 'blocked' OR state = 'running'"


def of(text: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Za-z]+|[0-9]+", text)]


def may_be_in_job(text: str) -> Q:
    """Keep the jobs that may have its words in their key or their reason."""
    return _condition(text, _OF_JOB, f"((({_IS_INDEXED}) AND {{}}) OR {_IS_ON_ITS_WAY})")


def may_be_in_payload(text: str) -> Q:
    """Of the jobs that are dead or were replayed, keep those whose payload may have its words."""
    return _condition(text, _OF_JOB, "{}")


def may_be_in_tag(column: str, text: str) -> Q:
    """Keep the rows whose tag, in this column, may have its words."""
    return _condition(text, _OF_TAG, "{}", F(column))


def _condition(text: str, indexed: str, around: str, *columns: F) -> Q:
    if not (words := of(text)) or db.dialect() is not db.POSTGRES:
        return Q()
    # The words need no quoting, because they have only letters and digits.
    has = f"({indexed} @> '{{{','.join(words)}}}' OR {indexed} @> {_LONG})"
    return Q(Func(*columns, template=around.format(has), output_field=BooleanField()))


@contextmanager
def through_indexes() -> Iterator[None]:
    """
    Keep PostgreSQL from reading whole tables where an index will do.

    It has no statistics of the words, and would hope to reach a LIMIT early by splitting each row.
    """
    if db.dialect() is not db.POSTGRES:
        yield
        return
    with db.for_large_joins():
        ((usual,),) = db.query("SHOW enable_seqscan")
        db.query("SET LOCAL enable_seqscan = off")
        yield
        db.query(f"SET LOCAL enable_seqscan = {usual}")
