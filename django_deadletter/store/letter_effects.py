"""The effects of any number of dead letters at once, and a person's word on those in doubt."""

from collections.abc import Collection
from itertools import repeat
from operator import attrgetter

from django.db.models import CharField, QuerySet, Value
from django.db.models.functions import Cast, Coalesce, Concat, Now, NullIf
from msgspec import Struct

from ..models import DeadLetter, Effect
from ..policy.definitions import find_definition
from .sets import grouped, id_set, one_of

# `effects.owner_of`, in SQL.
_OWNER = Coalesce(
    NullIf("key_digest", Value("")), Concat(Value("job:"), Cast("job_id", CharField()))
)
_BY_AGE = attrgetter("id")


class Recorded(Struct, gc=False):
    id: int
    name: str
    state: str
    starts: int

    @property
    def in_doubt(self) -> bool:
        return self.state == Effect.State.STARTED


def read(letters: QuerySet[DeadLetter]) -> dict[int, tuple[Recorded, ...]]:
    """By dead letter, oldest first, in one query. Dead letters with one key share its effects."""
    return _read(letters, "has_dead_job OR state = 'started'")


def in_doubt(letters: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.filter(one_of("pk", _read(letters, "state = 'started'")))


def _read(letters: QuerySet[DeadLetter], which: str) -> dict[int, tuple[Recorded, ...]]:
    groups = grouped(
        letters.values("id", "task", "key_scope", effect_owner=_OWNER),
        by=["chosen.task", "key_scope", "effect.task", "name", "state", "starts"],
        numbers=["chosen.id", "effect.id"],
        join=f"JOIN {Effect._meta.db_table} AS effect ON effect.owner = effect_owner AND ({which})",
    )
    found: dict[int, tuple[Recorded, ...]] = {}
    for own_task, scope, task, *facts, letter_ids, ids in groups:
        if task in (own_task, *scope.split(), *find_definition(own_task).names):
            effects = map(Recorded, ids, *map(repeat, facts))
            for letter, effect in zip(letter_ids, effects, strict=True):
                if letter in found:
                    found[letter] = tuple(sorted((*found[letter], effect), key=_BY_AGE))
                else:
                    found[letter] = (effect,)
    return found


def lock(letters: QuerySet[DeadLetter], name: str) -> None:
    """Until the transaction ends, no attempt can start or finish these."""
    list(_owned(letters).filter(name=name).select_for_update().values_list("pk"))


def settle(effect_ids: Collection[int], state: Effect.State, result: str, note: str) -> None:
    Effect.objects.filter(pk__in=id_set(effect_ids), state=Effect.State.STARTED).update(
        state=state, has_dead_job=True, result=result, note=note, state_changed_at=Now()
    )


def _owned(letters: QuerySet[DeadLetter]) -> QuerySet[Effect]:
    return Effect.objects.filter(owner__in=letters.order_by().values_list(_OWNER)).order_by("pk")
