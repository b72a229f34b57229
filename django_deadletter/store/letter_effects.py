"""The effects of any number of dead letters at once, and a person's word on those in doubt."""

from collections import defaultdict
from collections.abc import Collection
from operator import attrgetter

from django.db.models import CharField, Exists, OuterRef, QuerySet, Value
from django.db.models.functions import Cast, Coalesce, Concat, Now, NullIf
from msgspec import Struct

from ..models import DeadLetter, Effect
from ..policy.definitions import find_definition
from .sets import grouped, id_set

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
    """By dead letter, oldest first, in one query. Dead letters with one key share its effects."""
    groups = grouped(
        letters.values("id", "task", "key_scope", effect_owner=_OWNER),
        by="chosen.task, key_scope, effect.task, name, state, starts",
        numbers=["chosen.id", "effect.id"],
        join=f"""JOIN {Effect._meta.db_table} AS effect
                 ON effect.owner = effect_owner AND (has_dead_job OR state = 'started')""",
    )
    found: dict[int, list[Recorded]] = defaultdict(list)
    for own_task, scope, task, name, state, starts, ids in groups:
        if task in (own_task, *scope.split(), *find_definition(own_task).names):
            for letter, effect in ids:
                found[letter].append(Recorded(effect, task, name, state, starts))
    for effects in found.values():
        if len(effects) > 1:
            effects.sort(key=attrgetter("id"))
    return found


def in_doubt(letters: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    """For counting. Unlike `read`, it misses effects recorded under a task's earlier name."""
    started = Effect.objects.filter(
        state=Effect.State.STARTED, owner=OuterRef("effect_owner"), task=OuterRef("task")
    )
    return letters.alias(effect_owner=_OWNER).filter(Exists(started))


def maybe_in_doubt(letters: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    """All that are, and perhaps some whose key another task has in doubt."""
    started = Effect.objects.filter(state=Effect.State.STARTED, owner=OuterRef("effect_owner"))
    return letters.alias(effect_owner=_OWNER).filter(Exists(started))


def lock(letters: QuerySet[DeadLetter], name: str) -> None:
    """Until the transaction ends, no attempt can start or finish these."""
    list(_owned(letters).filter(name=name).select_for_update().values_list("pk"))


def settle(effect_ids: Collection[int], state: Effect.State, result: str, note: str) -> None:
    Effect.objects.filter(pk__in=id_set(effect_ids), state=Effect.State.STARTED).update(
        state=state, has_dead_job=True, result=result, note=note, state_changed_at=Now()
    )


def _owned(letters: QuerySet[DeadLetter]) -> QuerySet[Effect]:
    return Effect.objects.filter(owner__in=letters.order_by().values_list(_OWNER)).order_by("pk")
