"""Which members of gathers are needed by nobody once some parents are cancelled."""

from collections import defaultdict
from collections.abc import Collection

from django.db.models import Exists, OuterRef, Q, QuerySet

from ..models import Effect, Job, Member
from . import journals
from .sets import id_set, ids_of


def left_without_parent(job_ids: Collection[int]) -> set[int]:
    """Return these jobs' unfinished members, and theirs, unless another parent needs them."""
    family, newest = set(job_ids), set(job_ids)
    while newest and (found := _gathers_of(newest)):
        members = Member.objects.filter(gather_id__in=id_set(found)).values("job_id")
        newest = set(ids_of(Job.objects.filter(pk__in=members, finished_at=None))) - family
        family |= newest
    if not (left := family.difference(job_ids)):
        return left
    # A member that another parent needs goes on, and so needs its own members in turn.
    rows = Member.objects.filter(job_id__in=id_set(left))
    waiting = Effect.objects.filter(pk__in=rows.values("gather_id"), state=Effect.State.WAITING)
    by_parent = defaultdict(list)
    for parent, gather in waiting.filter(Exists(_may_go_on())).values_list("job_id", "pk"):
        by_parent[parent].append(gather)
    needing = by_parent.keys() - family
    while needing:
        theirs = id_set(gather for parent in needing for gather in by_parent[parent])
        needed = left.intersection(ids_of(Member.objects.filter(gather_id__in=theirs), "job_id"))
        left -= needed
        needing = by_parent.keys() & needed
    return left


def _gathers_of(job_ids: Collection[int]) -> set[int]:
    parents = Job.objects.filter(pk__in=id_set(job_ids), has_effects=True).only("key_digest")
    owners = [journals.owner_of(job) for job in parents]
    found = Effect.objects.filter(owner__in=owners, job_id__in=id_set(job_ids), kind="gather")
    return set(ids_of(found)) if owners else set()


def _may_go_on() -> QuerySet[Job]:
    may_be_replayed = Q(dead_letter__state__in=["open", "replaying"])
    return Job.objects.filter(
        Q(finished_at=None) | may_be_replayed, pk=OuterRef("job_id"), cancel=""
    )
