"""The writes behind a replay or a dismissal. All of them run in the caller's transaction."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Now

from ...models import DeadLetter, Job, Replay, ReplayItem
from ...models.deadletter import CLOSED, LetterState
from .. import counters, entries, gate, transitions, wakeups
from .. import waiting as waiting_jobs
from ..sets import grouped, id_set, ids_of, in_state, insert, one_of
from . import letter_effects
from .opening import end_items

HAS_STARTED = Q(start_at__lte=Now())
_FAILED = (ReplayItem.State.FAILED_SAME, ReplayItem.State.FAILED_NEW)


def letters(ids: Collection[int]) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.filter(one_of("pk", ids))


def around(ids: Collection[int]) -> QuerySet[DeadLetter]:
    """Return these dead letters and perhaps others: a range is quicker than a list of ids."""
    first, last = min(ids, default=0), max(ids, default=0)
    is_dense = last - first < 2 * len(ids)
    return DeadLetter.objects.filter(pk__range=(first, last)) if is_dense else letters(ids)


def with_progress() -> QuerySet[Replay]:
    """Return the replays, each with what `Replay.standstill` needs."""
    released = ReplayItem.objects.filter(replay=OuterRef("pk"), released_at__isnull=False)
    progress: dict[str, Any] = {"has_started": HAS_STARTED, "has_released": Exists(released)}
    return Replay.objects.annotate(**progress)


def lock_open(letter_ids: Collection[int]) -> None:
    """Lock those of these dead letters that are open. Workers write to the others."""
    still_open = in_state(letters(letter_ids), LetterState.OPEN).order_by("pk")
    list(still_open.select_for_update(no_key=True).values_list("pk"))


def move(letter_ids: Collection[int], source: LetterState, target: LetterState) -> None:
    """Change the state of those of these dead letters that are in `source`."""
    in_state(letters(letter_ids), source).update(
        state=target, revision=F("revision") + 1, state_changed_at=Now()
    )
    if target != LetterState.REPLAYING:
        job_ids = ids_of(letters(letter_ids), "job_id")
        waiting_jobs.note_ends(job_ids)
        if target in CLOSED:
            gate.check_soon(job_ids)


def have_changed(revisions: Mapping[int, int]) -> bool:
    """Return whether any of these dead letters is gone, or has another revision."""
    found = grouped(around(revisions).values("id", "revision"), by=["revision"], numbers=["id"])
    same = sum(list(map(revisions.get, ids)).count(revision) for revision, ids in found)
    return same < len(revisions)


def add_items(replay_id: int, letter_ids: Collection[int]) -> None:
    """Let open dead letters wait in a replay. Their jobs stay dead until they are released."""
    move(letter_ids, LetterState.OPEN, LetterState.REPLAYING)
    shared = {"replay_id": Value(replay_id), "state": Value("waiting")}
    insert(ReplayItem, letters(letter_ids), letter_id="id", task="task", **shared)


def note_choice(letter_ids: Collection[int], cause: str) -> None:
    """Remember that a person chose to replay these waiting items in spite of a cause."""
    if letter_ids:
        _waiting(letter_ids).update(cause=cause)


def waiting(replay_id: int) -> QuerySet[ReplayItem]:
    return ReplayItem.objects.filter(replay=replay_id, state=ReplayItem.State.WAITING)


def died_in(replay_id: int) -> QuerySet[DeadLetter]:
    """Return the open dead letters whose jobs died again in this replay, and had no later one."""
    later = ReplayItem.objects.filter(letter=OuterRef("letter"), pk__gt=OuterRef("pk"))
    items = ReplayItem.objects.filter(~Exists(later), replay=replay_id, state__in=_FAILED)
    return DeadLetter.objects.filter(pk__in=items.values("letter"), state=LetterState.OPEN)


def take_back(replay_id: int, letter_ids: Collection[int]) -> None:
    """Let dead letters from `died_in` wait in their replay again. The caller has locked them."""
    move(letter_ids, LetterState.OPEN, LetterState.REPLAYING)
    items = ReplayItem.objects.filter(replay=replay_id, letter__in=id_set(letter_ids))
    items.update(state=ReplayItem.State.WAITING, was_retried=False, cause="")


def set_state(replay_id: int, state: Replay.State, **fields: Any) -> None:
    """Change a replay's state. The caller has locked the replay and checked its state."""
    Replay.objects.filter(pk=replay_id).update(state=state, state_changed_at=Now(), **fields)


def cancel(replay_id: int, letter_ids: Collection[int]) -> None:
    """End these waiting items, and give their dead letters back to people."""
    items = ReplayItem.objects.filter(one_of("letter_id", letter_ids), replay=replay_id)
    end_items(in_state(items, ReplayItem.State.WAITING), ReplayItem.State.CANCELLED)
    move(letter_ids, LetterState.REPLAYING, LetterState.OPEN)


def withdraw(jobs: QuerySet[Job]) -> dict[int, str]:
    """Take these jobs out of the replays that have yet to release them. Return their tasks."""
    withdrawn: dict[int, str] = {}
    unfinished = Replay.objects.filter(finished_at=None)
    for replay_id in sorted(ids_of(unfinished)):
        items = waiting(replay_id).filter(Exists(jobs.filter(pk=OuterRef("letter__job_id"))))
        # The lock waits for a worker that is releasing jobs, and then keeps all workers out.
        if items.exists() and unfinished.filter(pk=replay_id).select_for_update(no_key=True):
            found = list(items.values_list("letter", "letter__job_id", "task"))
            cancel(replay_id, [letter for letter, _job, _task in found])
            withdrawn |= {job: task for _letter, job, task in found}
    return withdrawn


def finish(replay_id: int) -> int:
    """Finish a replay whose items have all ended. Return 1, or 0 if another worker was first."""
    unfinished = Replay.objects.filter(pk=replay_id, finished_at=None)
    unfinished.exclude(state=Replay.State.CANCELLED).update(
        state=Replay.State.FINISHED, state_changed_at=Now()
    )
    return unfinished.update(finished_at=Now())


def release(letter_ids: Collection[int]) -> None:
    """Queue the jobs of waiting items."""
    moved = transitions.apply_to_ids(
        transitions.REPLAY, letters(letter_ids).values_list("job_id", flat=True)
    )
    with_journal = [job.id for job in moved if job.has_effects or job.key_digest]
    letter_effects.accept_late_ends(with_journal)
    entries.reopen(with_journal)
    by_queue = Counter(job.queue for job in moved)
    counters.add({("finished", queue, "dead"): -count for queue, count in by_queue.items()})
    _waiting(letter_ids).update(state=ReplayItem.State.RELEASED, released_at=Now())
    wakeups.send_on_commit()


def block(letter_id: int, cause: str, other_job: int | None) -> None:
    """End a waiting item without running it, and give its dead letter back to people."""
    end_items(_waiting([letter_id]), ReplayItem.State.BLOCKED, cause=cause, other_job=other_job)
    move([letter_id], LetterState.REPLAYING, LetterState.OPEN)


def _waiting(letter_ids: Collection[int]) -> QuerySet[ReplayItem]:
    return in_state(ReplayItem.objects.filter(letter__in=id_set(letter_ids)), "waiting")
