"""
Decide for each dead letter whether it may be replayed, undone, closed, reopened or settled.

The number of queries does not grow with the number of dead letters.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import Any

from django.db.models import (
    Exists,
    F,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    TextChoices,
    TextField,
    Value,
)
from django.db.models.functions import Concat, StrIndex
from django.db.models.lookups import GreaterThan, IsNull
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from msgspec import Struct

from ..errors import RETRYABLE, Category, UnknownTask
from ..execution import renames
from ..models import AuditEvent, DeadLetter, Effect, Job, Key
from ..models.deadletter import CLOSED, LetterState
from ..models.job import UNFINISHED, JobState
from ..policy.definitions import find_definition, load_definition
from ..store import audit, db, entries
from ..store.dead_letters import letter_effects, replays
from ..store.dead_letters.letter_effects import Recorded
from ..store.sets import grouped, id_set, ids_of


class Cause(TextChoices):
    """Why a dead letter is not ready. A person may override those in CHOICES, and no others."""

    NOT_RETRYABLE = "not_retryable", _("Its error is not retryable")
    EDITED_AFTER_EFFECT = "edited_after_effect", _("It was edited after one of its effects began")
    OVERTAKEN = "overtaken", _("Later jobs with its ordering key have run")
    CHANGED = "changed", _("It has changed since the preview")
    GONE = "gone", _("It no longer exists")
    NOT_OPEN = "not_open", _("It is not open")
    NOT_PERMITTED = "not_permitted", _("Your permission does not cover it")
    TASK_GONE = "task_gone", _("Its task cannot be loaded")
    KEY_SUCCEEDED = "key_succeeded", _("Another job has succeeded with its key")
    KEY_IN_USE = "key_in_use", _("An unfinished job has its key")
    EFFECT_IN_DOUBT = "effect_in_doubt", _("One of its effects is in doubt")
    EFFECT_CHANGED = "effect_changed", _("One of its effects may have been renamed")
    KEY_REPEATED = "key_repeated", _("Another of these dead letters has its key")
    UNDONE = "undone", _("Its work has been undone")
    # These stand in the way of undoing.
    NOTHING_TO_UNDO = "nothing_to_undo", _("None of the effects that it has done has an undo task")
    RESULT_MISSING = "result_missing", _("An effect's result is missing, and has to be supplied")
    UNDO_TASK_GONE = "undo_task_gone", _("An undo task cannot be loaded")
    UNDO_DOES_NOT_FIT = "undo_does_not_fit", _("An undo task cannot take its effect's result")
    AWAITS_APPROVAL = "awaits_approval", _("It waits for a second person's approval")
    # These stand in the way of settling an effect.
    NOT_IN_DOUBT = "not_in_doubt", _("Its effect is no longer in doubt")
    STARTED_AGAIN = "started_again", _("Its effect was started again after the preview")
    EFFECT_IN_USE = "effect_in_use", _("An unfinished job with its key is working on its effects")
    # These stand in the way of reopening.
    NOT_CLOSED = "not_closed", _("It is not closed")
    JOB_NOT_DEAD = "job_not_dead", _("Its job is no longer dead")
    ERASED = "erased", _("Its job was erased")


CHOICES = (Cause.NOT_RETRYABLE, Cause.EDITED_AFTER_EFFECT, Cause.OVERTAKEN)
UNBLOCKED = (None, *CHOICES)


class Verdict(Struct, gc=False):
    """Whether one dead letter is ready for an action, and if not, why."""

    letter: int
    job: int
    revision: int
    task: str
    # None is "ready".
    cause: Cause | None = None
    # The job that stands in its way, or the latest that has overtaken it.
    other_job: int | None = None
    # The last thing that a person did to it, where that explains the cause.
    event: AuditEvent | None = None
    effects: Sequence[Recorded] = ()

    @property
    def is_blocked(self) -> bool:
        return self.cause not in UNBLOCKED

    @property
    def kind(self) -> str:
        return "blocked" if self.is_blocked else "needs_choice" if self.cause else "ready"

    @property
    def detail(self) -> str:
        """Who or what stands in its way."""
        if self.event:
            return self.event.summary
        return gettext("Job %(id)s") % {"id": self.other_job} if self.other_job else ""


Letters = QuerySet[DeadLetter]
# By dead letter, the revision that it must still have. None is any.
Revisions = Mapping[int, int | None]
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
    return _block(letters, verdicts, BLOCKS)


@db.for_large_joins(parallel=False)
def for_undo(letters: Letters) -> list[Verdict]:
    """Return whether each dead letter's state and key allow an undo. Its effects are not read."""
    return _block(letters, for_dismissal(letters), [Cause.KEY_SUCCEEDED, Cause.KEY_IN_USE])


def _block(letters: Letters, verdicts: list[Verdict], causes: Iterable[Cause]) -> list[Verdict]:
    left = [verdict for verdict in verdicts if verdict.cause in UNBLOCKED]
    for cause in causes:
        if left and (found := dict(BLOCKS[cause](letters.order_by(), left))):
            for verdict in left:
                if verdict.letter in found:
                    verdict.cause, verdict.other_job = cause, found[verdict.letter]
            left = [verdict for verdict in left if verdict.letter not in found]
    return verdicts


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


def _in_scope(task: str | OuterRef, scope: str | OuterRef) -> Q:
    # LIKE would read "_" as a wildcard and, on SQLite, ignore case.
    padded = (Concat(Value(" "), x, Value(" "), output_field=TextField()) for x in (scope, task))
    return Q(GreaterThan(StrIndex(*padded), 0))


def _keyed_with(letters: Letters, related: QuerySet[Any], job: str) -> Iterable[tuple[int, int]]:
    # EXISTS lets the database join whole tables, and leaves the subquery only the matches.
    matches = letters.filter(Exists(related), key_digest__gt="")
    return matches.values_list("pk", Subquery(related.values(job)[:1]))
