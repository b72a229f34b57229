"""The writes behind a replay or a dismissal. All of them run in the caller's transaction."""

from collections.abc import Collection
from datetime import timedelta

from django.db.models import F, QuerySet
from django.db.models.functions import Now

from ..models import DeadLetter, Replay, ReplayItem
from ..models.deadletter import LetterState
from . import db, transitions, wakeups
from .db import LETTER
from .sets import id_set


def letters(ids: Collection[int]) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.filter(pk__in=id_set(ids))


def lock_open(letter_ids: Collection[int]) -> None:
    """Wait for whoever else is acting on these. Workers write to the ones that are not open."""
    still_open = letters(letter_ids).filter(state=LetterState.OPEN).order_by("pk")
    list(still_open.select_for_update(no_key=True).values_list("pk"))


def move(letter_ids: Collection[int], source: LetterState, target: LetterState) -> None:
    letters(letter_ids).filter(state=source).update(
        state=target, revision=F("revision") + 1, state_changed_at=Now()
    )


def create(letter_ids: Collection[int], *, actor: str, reason: str, delay: float) -> Replay:
    """A replay whose items all wait. Their jobs stay dead until they are released."""
    start_at = Now() + timedelta(seconds=delay) if delay else Now()
    replay = Replay.objects.create(actor=actor, reason=reason, start_at=start_at)
    move(letter_ids, LetterState.OPEN, LetterState.REPLAYING)
    db.query(
        f"""INSERT INTO {ReplayItem._meta.db_table} (replay_id, letter_id, task, state)
            SELECT %(replay)s, letter.id, task, 'waiting'
            FROM {db.dialect().rows(id="bigint")} JOIN {LETTER} AS letter ON letter.id = v.id
            ORDER BY letter.id""",
        {"replay": replay.pk},
        [{"id": letter_id} for letter_id in letter_ids],
    )
    replay.refresh_from_db()
    return replay


def release(letter_ids: Collection[int]) -> None:
    """Queue the jobs of waiting items."""
    transitions.apply_to_ids(
        transitions.REPLAY, letters(letter_ids).values_list("job_id", flat=True)
    )
    _waiting(letter_ids).update(state=ReplayItem.State.RELEASED)
    wakeups.send_on_commit()


def block(letter_id: int, cause: str, other_job: int | None) -> None:
    """End a waiting item without running it, and give its dead letter back to people."""
    _waiting([letter_id]).update(state=ReplayItem.State.BLOCKED, cause=cause, other_job=other_job)
    move([letter_id], LetterState.REPLAYING, LetterState.OPEN)


def _waiting(letter_ids: Collection[int]) -> QuerySet[ReplayItem]:
    return ReplayItem.objects.filter(letter__in=id_set(letter_ids), state=ReplayItem.State.WAITING)
