"""The tags of a row's job. In a condition, `job` is the path from the row to that job's id."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet

from ..models import DeadLetter, Effect, Tag
from . import db
from .sets import id_set, ids_of, one_of

_FEW = 10_000


def any_of(rows: QuerySet[Any], names: Collection[str], job: str) -> Q:
    """Return the condition that a job has one of these tags. It is valid only for `rows`."""
    if rows.model is not DeadLetter or not names:
        return Q(exists(names, job))
    # A page reads the dead letters many times, and should look up their tags only once.
    tagged = Tag.objects.filter(name__in=names, job__in=rows.values(job))
    return one_of(job, ids_of(tagged, "job_id"))


def of_jobs(names: Collection[str]) -> Q:
    """Return a condition on jobs that needs no join if the tags are rare, and so stays quick."""
    tagged = Tag.objects.filter(name__in=names).values_list("job", flat=True)
    few = list(tagged[: _FEW + 1])
    return one_of("pk", few) if len(few) <= _FEW else Q(exists(names, "pk"))


@contextmanager
def joined_in_bulk() -> Iterator[None]:
    """
    Make PostgreSQL join tags in bulk, until the transaction ends.

    It overprices EXISTS after OR, and would look up a million jobs one by one to avoid it.
    """
    with db.for_large_joins():
        if db.dialect() is db.POSTGRES:
            db.query("SET LOCAL enable_nestloop = off")
        yield


def exists(names: Collection[str], job: str) -> Exists:
    # With IN after OR, a subquery that outgrows the database's memory is read again for every row.
    return Exists(Tag.objects.filter(name__in=names, job=OuterRef(job)))


def leave_to_effects(job_ids: Collection[int]) -> None:
    """Copy the tags of jobs that are about to be pruned to their effects, which outlive them."""
    names: dict[int, list[str]] = {}
    owners = set()
    tags = Tag.objects.filter(job__in=id_set(job_ids), job__has_effects=True).order_by("name")
    for job, digest, name in tags.values_list("job", "job__key_digest", "name"):
        names.setdefault(job, []).append(name)
        owners.add(digest or f"job:{job}")
    # Pruning never waits for a worker. A locked effect belongs to a later job with the same key.
    effects = Effect.objects.filter(owner__in=owners).select_for_update(skip_locked=True)
    found = effects.values_list("pk", "job_id")
    if rows := [{"id": pk, "names": "\n".join(names[job])} for pk, job in found if job in names]:
        table, listed = Effect._meta.db_table, db.dialect().rows(id="bigint", names="text")
        db.query(
            f"UPDATE {table} SET tags = v.names FROM {listed} WHERE {db.by_id(table)}", rows=rows
        )
