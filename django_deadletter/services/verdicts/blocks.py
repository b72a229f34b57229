"""What keeps a dead letter from being replayed, whatever a person chooses."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from django.db.models import (
    Exists,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    TextField,
    Value,
)
from django.db.models.functions import Concat, StrIndex
from django.db.models.lookups import GreaterThan

from ...errors import Category, UnknownTask
from ...execution import renames
from ...models import Effect, Job, Key
from ...models.job import UNFINISHED
from ...policy.definitions import find_definition, load_definition
from ...store.dead_letters import letter_effects, replays
from ...store.sets import grouped, id_set, ids_of
from .verdict import UNBLOCKED, Cause, Letters, Verdict

# Given the dead letters, and the verdicts that nothing has blocked yet, a check yields the id of
# each dead letter that it blocks, with the id of the job that is in its way, if there is one.
Check = Callable[[Letters, Sequence[Verdict]], Iterable[tuple[int, int | None]]]


def _task_gone(letters: Letters, verdicts: Sequence[Verdict]) -> Iterable[tuple[int, None]]:
    gone = set()
    for name in {verdict.task for verdict in verdicts}:
        try:
            load_definition(name)
        except UnknownTask:
            gone.add(name)
    return [(v.letter, None) for v in verdicts if v.task in gone] if gone else []


def _undone(letters: Letters, verdicts: Sequence[Verdict]) -> Iterable[tuple[int, int]]:
    # An undo closes its dead letter. So this one was reopened, or another has its key.
    shared = Key.objects.filter(failures__gt=1).values("digest")
    return [
        *letter_effects.undone(letters.filter(revision__gte=2)).items(),
        *letter_effects.undone(letters.filter(Exists(shared), key_digest__in=shared)).items(),
    ]


def _key_succeeded(letters: Letters, verdicts: Sequence[Verdict]) -> Iterable[tuple[int, int]]:
    keys = Key.objects.filter(
        _in_scope("task", OuterRef("key_scope")),
        digest=OuterRef("key_digest"),
        succeeded_by__isnull=False,
        failures__gt=0,
    )
    # Where there is no such key at all, the database then reads no dead letter.
    any_such = Exists(Key.objects.filter(failures__gt=0, succeeded_by__isnull=False))
    return _keyed_with(letters.filter(any_such), keys, "succeeded_by")


def _key_in_use(letters: Letters, verdicts: Sequence[Verdict]) -> Iterable[tuple[int, int]]:
    rivals = dict(unfinished_with_key(letters))
    own = {v.letter: v.job for v in verdicts if v.letter in rivals} if rivals else {}
    ordered = Job.objects.filter(
        pk__in=id_set([*own.values(), *rivals.values()]), order_digest__gt=""
    )
    order = dict(ordered.values_list("pk", "order_digest"))
    unstarted = set(ordered.filter(started_at=None).values_list("pk", flat=True))
    # One that waits in order behind the dead job can only go on once that has been replayed.
    return [
        (letter, rival)
        for letter, rival in rivals.items()
        if rival not in unstarted or order[rival] != order.get(own.get(letter, 0))
    ]


def unfinished_with_key(letters: Letters, *conditions: Q) -> Iterable[tuple[int, int]]:
    """Return (dead letter id, job id) where an unfinished job has the same idempotency key."""
    unfinished = Job.objects.filter(
        *conditions,
        UNFINISHED,
        _in_scope("task", OuterRef("key_scope")) | _in_scope(OuterRef("task"), "key_scope"),
        key_digest=OuterRef("key_digest"),
        key_digest__gt="",
    )
    return _keyed_with(letters, unfinished, "pk")


def _effect_in_doubt(letters: Letters, verdicts: Sequence[Verdict]) -> Iterable[tuple[int, None]]:
    return [(v.letter, None) for v in verdicts for e in v.effects if e.needs_person]


def _effect_changed(letters: Letters, verdicts: Sequence[Verdict]) -> Iterable[tuple[int, None]]:
    return [(letter, None) for letter in unanswered_renames(letters)]


def unanswered_renames(letters: Letters) -> dict[int, list[Effect]]:
    """Return, by dead letter, the effects that stopped its job and that the code still lacks."""
    found = letter_effects.with_successor(letters)

    @cache
    def is_gone(task: str, named_by: str) -> bool:
        return bool(renames.gone([named_by], find_definition(task)))

    lost = {pk: [e for e in some if is_gone(e.task, e.named_by)] for pk, some in found.items()}
    return {letter: effects for letter, effects in lost.items() if effects}


def _key_repeated(letters: Letters, verdicts: Sequence[Verdict]) -> Iterable[tuple[int, int]]:
    """
    Block all but one of the dead letters that share a key.

    The one that stays is not a key conflict if possible, then ready if possible, then the newest.
    """
    # This avoids a join of the dead letters with themselves, which stale statistics make quadratic.
    died_again = Key.objects.filter(failures__gt=1).values("digest")
    keyed = letters.filter(Exists(died_again), key_digest__in=died_again).values("id", "key_digest")
    repeated = grouped(keyed, by=["key_digest"], numbers=["id"], at_least=2)
    rivals = replays.letters([letter for _digest, ids in repeated for letter in ids])
    keys = {
        letter: [(digest, task) for task in scope.split()]
        for letter, digest, scope in rivals.values_list("pk", "key_digest", "key_scope")
    }
    conflicts = set(ids_of(rivals.filter(category=Category.KEY_CONFLICT))) if keys else set()
    taken: dict[tuple[str, str], int] = {}
    contenders = (verdict for verdict in verdicts if verdict.letter in keys) if keys else ()
    for verdict in sorted(
        contenders, key=lambda v: (v.letter in conflicts, v.cause is not None, -v.job)
    ):
        if winner := next((taken[key] for key in keys[verdict.letter] if key in taken), None):
            yield verdict.letter, winner
        else:
            taken.update(dict.fromkeys(keys[verdict.letter], verdict.job))


# The first that applies is the cause. KEY_REPEATED stays last: it chooses among what is left.
BLOCKS: dict[Cause, Check] = {
    Cause.UNDONE: _undone,
    Cause.TASK_GONE: _task_gone,
    Cause.KEY_SUCCEEDED: _key_succeeded,
    Cause.KEY_IN_USE: _key_in_use,
    Cause.EFFECT_CHANGED: _effect_changed,
    Cause.EFFECT_IN_DOUBT: _effect_in_doubt,
    Cause.KEY_REPEATED: _key_repeated,
}


def apply(letters: Letters, verdicts: list[Verdict], causes: Iterable[Cause]) -> list[Verdict]:
    """Give each verdict that is not blocked yet the first of these causes that applies."""
    left = [verdict for verdict in verdicts if verdict.cause in UNBLOCKED]
    for cause in causes:
        if left and (found := dict(BLOCKS[cause](letters.order_by(), left))):
            for verdict in left:
                if verdict.letter in found:
                    verdict.cause, verdict.other_job = cause, found[verdict.letter]
            left = [verdict for verdict in left if verdict.letter not in found]
    return verdicts


def _in_scope(task: str | OuterRef, scope: str | OuterRef) -> Q:
    # LIKE would read "_" as a wildcard and, on SQLite, ignore case.
    padded = (Concat(Value(" "), x, Value(" "), output_field=TextField()) for x in (scope, task))
    return Q(GreaterThan(StrIndex(*padded), 0))


def _keyed_with(letters: Letters, related: QuerySet[Any], job: str) -> Iterable[tuple[int, int]]:
    # EXISTS lets the database join whole tables, and leaves the subquery only the matches.
    matches = letters.filter(Exists(related), key_digest__gt="")
    return matches.values_list("pk", Subquery(related.values(job)[:1]))
