"""The effects of any number of dead letters at once, and a person's word on those in doubt."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache

from django.db.models import CharField, Exists, OuterRef, QuerySet, Value
from django.db.models.functions import Cast, Coalesce, Concat, Now, NullIf
from msgspec import Struct

from ..models import DeadLetter, Effect
from ..policy.definitions import find_definition
from .sets import id_set

# `effects.owner_of`, in SQL.
_OWNER = Coalesce(
    NullIf("key_digest", Value("")), Concat(Value("job:"), Cast("job_id", CharField()))
)


class Recorded(Struct, gc=False):
    id: int
    task: str
    name: str
    state: str
    starts: int

    def __repr__(self) -> str:
        # Django's debug log prints template contexts, and a name may hold an address.
        return f"<Recorded {self.id}: {self.state}>"

    @property
    def in_doubt(self) -> bool:
        return self.state == Effect.State.STARTED


def read(letters: QuerySet[DeadLetter]) -> dict[int, list[Recorded]]:
    """By dead letter, in two queries. Dead letters with one key share its effects."""
    by_owner = defaultdict(list)
    for owner, *fields in _owned(letters).values_list("owner", *Recorded.__struct_fields__):
        by_owner[owner].append(Recorded(*fields))
    if not by_owner:
        return {}

    @cache
    def names(task: str, scope: str) -> set[str]:
        return {task, *scope.split(), *find_definition(task).names}

    rows = letters.order_by().values_list("pk", _OWNER, "task", "key_scope")
    return {
        letter: [effect for effect in by_owner[owner] if effect.task in names(task, scope)]
        for letter, owner, task, scope in rows
        if owner in by_owner
    }


def in_doubt(letters: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    """For counting. Unlike `read`, it misses effects recorded under a task's earlier name."""
    started = Effect.objects.filter(
        state=Effect.State.STARTED, owner=OuterRef("effect_owner"), task=OuterRef("task")
    )
    return letters.alias(effect_owner=_OWNER).filter(Exists(started))


def lock(letters: QuerySet[DeadLetter], name: str) -> None:
    """Until the transaction ends, no attempt can start or finish these."""
    list(_owned(letters).filter(name=name).select_for_update().values_list("pk"))


def settle(effect_ids: Collection[int], state: Effect.State, result: str, note: str) -> None:
    Effect.objects.filter(pk__in=id_set(effect_ids), state=Effect.State.STARTED).update(
        state=state, result=result, note=note, state_changed_at=Now()
    )


def _owned(letters: QuerySet[DeadLetter]) -> QuerySet[Effect]:
    return Effect.objects.filter(owner__in=letters.order_by().values_list(_OWNER)).order_by("pk")
