"""The verdicts for each action."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter

from django.db.models import (
    Exists,
    F,
    OuterRef,
    Q,
    Subquery,
)
from django.db.models.lookups import GreaterThan, IsNull

from ...errors import RETRYABLE, Category
from ...models import Effect, Job, Key
from ...models.deadletter import CLOSED, LetterState
from ...models.job import JobState
from ...policy.definitions import find_definition
from ...store import audit, db, entries
from ...store.dead_letters import letter_effects
from ...store.dead_letters.letter_effects import Recorded
from ...store.sets import grouped, ids_of
from . import blocks
from .blocks import unfinished_with_key
from .verdict import Cause, Letters, Revisions, Verdict


@db.for_large_joins(parallel=False)
def for_replay(
    letters: Letters, revisions: Revisions | None = None, state: LetterState = LetterState.OPEN
) -> list[Verdict]:
    """
    Return whether each dead letter may be replayed.

    With `revisions`, only those dead letters are checked. `state` is the one that they should be
    in.
    """
    recorded, overtaken = letter_effects.read(letters), _overtaken(letters.order_by())

    waits_again = _reopen_waits(letters, recorded)

    def mark_choices(
        group: list[Verdict], category: str, is_edited: bool, is_corrected: bool
    ) -> None:
        # A doubt or a changed effect is a block for as long as it lasts, and needs no choice after.
        if category in (Category.EFFECT_IN_DOUBT, Category.EFFECT_CHANGED):
            # With no record at all, nothing shows that it is settled.
            _mark([v for v in group if v.letter not in recorded], Cause.NOT_RETRYABLE)
        elif not (category in RETRYABLE or is_edited or is_corrected):
            _mark([v for v in group if v.letter not in waits_again], Cause.NOT_RETRYABLE)
        for verdict in group if is_edited or overtaken else ():
            if verdict.letter in overtaken:
                verdict.cause, verdict.other_job = Cause.OVERTAKEN, overtaken[verdict.letter]
            elif is_edited and any(e.has_begun_work for e in recorded.get(verdict.letter, ())):
                verdict.cause = Cause.EDITED_AFTER_EFFECT

    verdicts = _read(letters, revisions, [state], Cause.NOT_OPEN, mark_choices)
    for verdict in verdicts:
        verdict.effects = recorded.get(verdict.letter, ())
    return blocks.apply(letters, verdicts, blocks.BLOCKS)


@db.for_large_joins(parallel=False)
def for_undo(letters: Letters) -> list[Verdict]:
    """Return whether each dead letter's state and key allow an undo. Its effects are not read."""
    return blocks.apply(letters, for_dismissal(letters), [Cause.KEY_SUCCEEDED, Cause.KEY_IN_USE])


def for_dismissal(letters: Letters, revisions: Revisions | None = None) -> list[Verdict]:
    return _read(letters, revisions, [LetterState.OPEN], Cause.NOT_OPEN)


@db.for_large_joins(parallel=False)
def for_reopening(letters: Letters, revisions: Revisions | None = None) -> list[Verdict]:
    verdicts = _read(letters, revisions, CLOSED, Cause.NOT_CLOSED)
    # The dead jobs are read, because the others may be millions.
    dead = letters.filter(state__in=CLOSED, job__state=JobState.DEAD)
    rows = dead.values("id", is_erased=IsNull(F("job__erased_at"), False))
    causes: dict[int, Cause | None] = {}
    for is_erased, ids in grouped(rows, by=["is_erased"], numbers=["id"]):
        causes |= dict.fromkeys(ids, Cause.ERASED if is_erased else None)
    for verdict in verdicts:
        verdict.cause = verdict.cause or causes.get(verdict.letter, Cause.JOB_NOT_DEAD)
    return verdicts


@db.for_large_joins(parallel=False)
def for_settle(letters: Letters) -> list[Verdict]:
    """Return whether a person may change each dead letter's effects now."""
    verdicts, recorded = for_dismissal(letters), letter_effects.read(letters)
    # A job that only waits for its first turn is no obstacle: it needs the answer too.
    is_working = Q(state=Job.State.RUNNING) | Q(has_effects=True)
    busy = dict(unfinished_with_key(letters.order_by(), is_working))
    for verdict in verdicts:
        verdict.effects = recorded.get(verdict.letter, ())
        if verdict.cause is None and verdict.letter in busy:
            verdict.cause, verdict.other_job = Cause.EFFECT_IN_USE, busy[verdict.letter]
    return verdicts


def _read(
    letters: Letters,
    revisions: Revisions | None,
    expected: Collection[str],
    otherwise: Cause,
    mark_choices: Callable[[list[Verdict], str, bool, bool], None] = lambda *_: None,
) -> list[Verdict]:
    """Return the verdicts that follow from the dead letters' own columns, in the order of ids."""
    verdicts = []
    shared = ("revision", "task", "state", "category")
    since_death = {
        f"is_{what}": GreaterThan(F(f"{what}_at"), F("died_at")) for what in ("edited", "corrected")
    }
    rows = letters.values("id", "job_id", *shared, **since_death)
    for revision, task, state, category, is_edited, is_corrected, ids, jobs in grouped(
        rows, by=[*shared, *since_death], numbers=["id", "job_id"]
    ):
        group = list(map(Verdict, ids, jobs, repeat(revision), repeat(task)))
        if revisions is not None:
            group = [verdict for verdict in group if verdict.letter in revisions]
        verdicts += group
        if state in expected:
            mark_choices(group, category, is_edited, is_corrected)
        else:
            _mark(group, otherwise)
        if revisions is not None:
            _mark([v for v in group if revisions[v.letter] not in (revision, None)], Cause.CHANGED)
    verdicts.sort(key=attrgetter("letter"))
    explained = (Cause.CHANGED, Cause.NOT_OPEN)
    touched = [v for v in verdicts if v.cause is not None and v.cause in explained]
    events = audit.latest([verdict.letter for verdict in touched])
    for verdict in touched:
        verdict.event = events.get(verdict.letter)
    return verdicts


def _mark(verdicts: Iterable[Verdict], cause: Cause) -> None:
    for verdict in verdicts:
        verdict.cause = cause


def _overtaken(letters: Letters) -> dict[int, int]:
    """Return, by dead letter, the latest job with its ordering key, if that came after its own."""
    ordering = Key.objects.filter(kind=Key.Kind.ORDERING, last_job__isnull=False)
    # A dead job stops its ordering key, so only one that was closed and reopened can be overtaken,
    # or one that is debounced.
    names = letters.values_list("task", flat=True).distinct()
    debounced = [name for name in names if find_definition(name).policy.debounce]
    revised = letters.filter(Q(revision__gte=2) | Q(task__in=debounced), job__order_digest__gt="")
    later = ordering.filter(digest=OuterRef("job__order_digest"), last_job__gt=OuterRef("job_id"))
    return dict(
        revised.filter(Exists(later)).values_list("pk", Subquery(later.values("last_job")[:1]))
    )


def _reopen_waits(letters: Letters, recorded: Mapping[int, Sequence[Recorded]]) -> set[int]:
    """Return the dead letters whose replay would wait again, and show those waits as waiting."""
    expired = [(pk, e) for pk, some in recorded.items() for e in some if e.state == "expired"]
    if not expired:
        return set()
    jobs = dict(letters.filter(category=Category.WAIT_EXPIRED).values_list("pk", "job_id"))
    reopenable, found = set(ids_of(entries.reopenable(jobs.values()))), set()
    for letter, entry in expired:
        if letter in jobs and entry.id in reopenable:
            entry.state = Effect.State.WAITING.value
            found.add(letter)
    return found
