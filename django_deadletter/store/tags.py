"""Conditions on the tags of a row's job. `job` is the path from the row to that job's id."""

from collections.abc import Collection
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet

from ..models import DeadLetter, Tag
from .sets import ids_of, one_of


def any_of(rows: QuerySet[Any], names: Collection[str], job: str) -> Q:
    """For these rows only."""
    if rows.model is not DeadLetter or not names:
        return Q(exists(names, job))
    # A page reads the dead letters many times, and should look up their tags only once.
    tagged = Tag.objects.filter(name__in=names, job__in=rows.values(job))
    return one_of(job, ids_of(tagged, "job_id"))


def exists(names: Collection[str], job: str) -> Exists:
    # Not IN: after OR, a subquery that outgrows the database's memory is read again for every row.
    return Exists(Tag.objects.filter(name__in=names, job=OuterRef(job)))
