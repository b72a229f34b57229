"""Reading the effects of many dead letters at once, and storing a person's answers about them."""

from collections.abc import Collection
from itertools import repeat
from operator import attrgetter

from django.db.models import BooleanField, CharField, Exists, OuterRef, QuerySet, Subquery, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import Cast, Coalesce, Concat, Now, NullIf
from msgspec import Struct

from ...errors import Category
from ...models import DeadLetter, Effect, Event
from ...policy.definitions import find_definition
from .. import db, entries, members
from ..sets import grouped, id_set, ids_of, one_of

# This is `journals.owner_of` in SQL.
_OWNER = Coalesce(
    NullIf("key_digest", Value("")), Concat(Value("job:"), Cast("job_id", CharField()))
)
_BY_AGE = attrgetter("id")
# A preview compares with this for every effect, and an enum's member is slow to look up.
_STARTED = Effect.State.STARTED.value
WAITS = (Effect.Kind.SLEEP, Effect.Kind.EVENT)


class Recorded(Struct, gc=False):
    """What a replay's preview needs to know about one entry of a journal."""

    id: int
    name: str
    kind: str
    state: str
    starts: int
    # For one in doubt: whether a replay could settle it, by `repeat_within` or `reconcile`.
    settles_itself: bool = False

    @property
    def in_doubt(self) -> bool:
        return self.state == _STARTED

    @property
    def has_begun_work(self) -> bool:
        """Whether it has done something with the job's arguments. A wait has not."""
        return self.kind not in WAITS and self.state != Effect.State.NOT_PERFORMED

    @property
    def needs_person(self) -> bool:
        return self.state == _STARTED and not self.settles_itself


def read(letters: QuerySet[DeadLetter]) -> dict[int, tuple[Recorded, ...]]:
    """Return each dead letter's effects, oldest first. Those with one key share its effects."""
    found = _read(letters, "has_dead_job OR state = 'started'")
    if doubts := [effect for some in found.values() for effect in some if effect.in_doubt]:
        settles_itself = RawSQL(_settles_itself_sql(), (), BooleanField())
        settling = set(ids_of(Effect.objects.filter(settles_itself, state=Effect.State.STARTED)))
        for effect in doubts:
            effect.settles_itself = effect.id in settling
    return found


def in_doubt(letters: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    """Return the dead letters that have an effect in doubt."""
    return DeadLetter.objects.filter(one_of("pk", _read(letters, "state = 'started'")))


def needing_a_person(letters: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    """Return the dead letters with an effect in doubt that no replay could settle."""
    found = _read(letters, f"state = 'started' AND NOT ({_settles_itself_sql()})")
    return DeadLetter.objects.filter(one_of("pk", found))


def undone(letters: QuerySet[DeadLetter]) -> dict[int, int]:
    """Return, for each dead letter with an effect that is undone, the job that undoes one."""
    if not (found := _read(letters, "undo_job IS NOT NULL")):
        return {}
    last = Effect.objects.filter(pk__in=id_set(some[-1].id for some in found.values()))
    jobs = dict(last.values_list("pk", "undo_job"))
    return {letter: job for letter, some in found.items() if (job := jobs[some[-1].id])}


def _settles_itself_sql() -> str:
    age = db.dialect().age("started_at")
    return f"can_settle_itself AND (settles_within IS NULL OR {age} < settles_within)"


def _read(letters: QuerySet[DeadLetter], which: str) -> dict[int, tuple[Recorded, ...]]:
    """Return by dead letter the effects that satisfy the SQL condition `which`."""
    groups = grouped(
        letters.values("id", "task", "key_scope", effect_owner=_OWNER),
        by=["chosen.task", "key_scope", "effect.task", "name", "kind", "state", "starts"],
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
    """Lock the dead letters' effects of this name, so that no attempt starts or finishes one."""
    found = Effect.objects.filter(owner__in=letters.order_by().values_list(_OWNER), name=name)
    list(found.order_by("pk").select_for_update().values_list("pk"))


def settle(effect_ids: Collection[int], state: Effect.State, result: str, note: str) -> None:
    """Store a person's answer, or their correction of one. The caller has locked the effects."""
    rows = Effect.objects.filter(pk__in=id_set(effect_ids))
    rows.filter(state=Effect.State.STARTED).update(was_in_doubt=True)
    rows.update(
        state=state,
        has_dead_job=True,
        result=result,
        note=note,
        refusal="",
        state_changed_at=Now(),
        settled_at=Now(),
    )


def accept_late_ends(job_ids: Collection[int]) -> None:
    """
    Let these jobs pass the waits that they died of, if their events or members have come since.

    A time-out that is a fixed time would otherwise expire again in every replay.
    """
    waits, event = entries.reopenable(job_ids), Event.objects.filter(digest=OuterRef("event"))
    waits.filter(Exists(event)).update(
        state=Effect.State.DONE, result=Subquery(event.values("value")), state_changed_at=Now()
    )
    gathers = waits.filter(kind=Effect.Kind.GATHER).values_list("pk", "accepts_dead")
    if ended := [pk for pk, accepts_dead in gathers if not members.last_pending(pk, accepts_dead)]:
        # The handler counts the members, and finds none that ended after this deadline.
        waits.filter(pk__in=id_set(ended)).update(state=Effect.State.WAITING, due_at=db.now() + 1)


def rename(effect: Effect, *, name: str, name_digest: str, named_by: str) -> None:
    """Rename an effect. It replaces one that has the new name and was not performed."""
    same_owner = Effect.objects.filter(owner=effect.owner, task=effect.task)
    same_owner.filter(name_digest=name_digest, state=Effect.State.NOT_PERFORMED).delete()
    same_owner.filter(pk=effect.pk).update(name=name, name_digest=name_digest, named_by=named_by)


def with_successor(letters: QuerySet[DeadLetter]) -> dict[int, list[Effect]]:
    """Return by dead letter the effects that stopped its job, as they may have been renamed."""
    stopped = letters.filter(category=Category.EFFECT_CHANGED)
    found = _read(stopped, "successor <> '' AND state <> 'not_performed'")
    if not found:
        return {}
    ids = id_set(effect.id for some in found.values() for effect in some)
    rows = {row.pk: row for row in Effect.objects.filter(pk__in=ids).defer("result")}
    return {letter: [rows[effect.id] for effect in some] for letter, some in found.items()}
