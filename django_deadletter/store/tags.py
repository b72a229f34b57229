"""The tags of a row's job. In a condition, `job` is the path from the row to that job's id."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django.db.models import Exists, Min, OuterRef, Q, QuerySet

from ..models import DeadLetter, Effect, EffectTag, Job, Tag
from . import db
from .sets import id_set, ids_of, one_of

_FEW = 10_000


def any_of(rows: QuerySet[Any], names: Collection[str], job: str) -> Q:
    """Return the condition that a job has one of these tags. It is valid only for `rows`."""
    if rows.model is not DeadLetter or not names:
        return Q(exists(names, job))
    # A page reads the dead letters many times, and should look up their tags only once.
    tagged = Tag.objects.filter(name__in=names, job__in=rows.values(job))
    with db.for_large_joins():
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
    """Copy the tags and keys of jobs that are about to be pruned to the effects that they leave."""
    jobs = Job.objects.filter(pk__in=id_set(job_ids), has_effects=True)
    digests = dict(jobs.values_list("pk", "key_digest"))
    owners = {digest or f"job:{pk}" for pk, digest in digests.items()}
    effects = Effect.objects.filter(owner__in=owners).values_list("job_id", "idempotency_key")
    left = [row for row in effects.annotate(Min("pk")) if row[0] in digests]
    first = {job: effect for job, _key, effect in left}
    tags = Tag.objects.filter(job__in=id_set(first)).values_list("job", "name")
    names = {(effect, key) for _job, key, effect in left if key}
    names |= {(first[job], name) for job, name in tags}
    EffectTag.objects.bulk_create(EffectTag(effect_id=pk, name=name) for pk, name in sorted(names))
