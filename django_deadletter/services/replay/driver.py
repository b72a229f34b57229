"""Release the jobs of confirmed replays. Every worker calls `drive`, which keeps no state."""

from collections.abc import Collection

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now

from ...models import DeadLetter, Replay, ReplayItem, ReplayPace
from ...models.replay import UNENDED
from ...policy.definitions import find_definition
from ...store import db
from ...store.dead_letters import replays
from .. import verdicts
from ..bulk import batches, decisions
from . import canary

# The most items of one task and one replay in one pass.
BATCH = 1000
# Seconds of a task's rate that may wait in the queue, where neither a halt nor a pause helps.
_BACKLOG = 10

_IS_DUE = Q(state=Replay.State.RUNNING, start_at__lte=Now())


def drive() -> int:
    """
    Run one bounded pass, with one batch of a bulk decision.

    Return how many dead letters it moved and replays it halted or finished.
    """
    moved = 0
    for replay_id, is_due, has_waiting, has_unended in _unfinished():
        if is_due and has_waiting:
            moved += _advance(replay_id)
        elif not has_unended:
            with db.transaction():
                moved += replays.finish(replay_id)
    return moved + batches.advance()


def has_work(queues: Collection[str]) -> bool:
    """Return whether `drive` has something to do for these queues. No queues means all."""
    if decisions.unfinished().exists():
        return True
    unfinished = _unfinished()
    if not all(has_unended for *_, has_unended in unfinished):
        return True
    due = [pk for pk, is_due, has_waiting, _ in unfinished if is_due and has_waiting]
    for replay in Replay.objects.filter(pk__in=due):
        whole, by_task = _first_attempts(replay)
        if any(attempts.is_bad for attempts in (whole, *by_task.values())):
            return True
        # Assume the lowest rate, because the supervisor asks this and imports no task.
        tasks = [task for task, attempts in by_task.items() if attempts.room(0)]
        items = replays.waiting(replay.pk).filter(task__in=tasks)
        if whole.room() and (items.filter(letter__queue__in=queues) if queues else items).exists():
            return True
    return False


def has_brokered_waiting() -> bool:
    """Return whether a due replay has yet to release a job that belongs to a bridge."""
    due = Replay.objects.filter(_IS_DUE, finished_at=None).values_list("pk", flat=True)
    return any(replays.waiting(pk).filter(letter__job__is_brokered=True).exists() for pk in due)


def _advance(replay_id: int) -> int:
    """Halt a replay, or release as many of its jobs as the canary and the rates allow."""
    with db.transaction():
        # Under this lock no other worker spends the same room, and a pause is exact.
        due = Replay.objects.filter(_IS_DUE, pk=replay_id)
        if (replay := due.select_for_update(skip_locked=True, no_key=True).first()) is None:
            return 0
        whole, by_task = _first_attempts(replay)
        for attempts in (whole, *by_task.values()):
            if by_task and attempts.is_bad:
                counts = {"halt_failed": sum(attempts.sample), "halt_tried": len(attempts.sample)}
                replays.set_state(replay_id, Replay.State.HALTED, **counts)
                return 1
        moved, room = 0, whole.room()
        for task, attempts in by_task.items():
            if limit := min(room - moved, _room(task, attempts)):
                moved += _release(replay_id, task, limit)
    return moved


def _first_attempts(replay: Replay) -> tuple[canary.FirstAttempts, dict[str, canary.FirstAttempts]]:
    """
    Return the first attempts of the whole replay, and those of each task.

    Each task is checked separately too, so that a healthy one cannot hide a failing one.
    """
    # A replay that is resumed starts afresh, with a new canary.
    released = ReplayItem.objects.filter(replay=replay, released_at__gte=replay.state_changed_at)
    tasks = replays.waiting(replay.pk).order_by("task").values_list("task", flat=True).distinct()
    return canary.read(released), {task: canary.read(released.filter(task=task)) for task in tasks}


def _room(task: str, attempts: canary.FirstAttempts) -> int:
    return attempts.room(_BACKLOG * find_definition(task).policy.replay_rate)


def _release(replay_id: int, task: str, limit: int) -> int:
    rate = find_definition(task).policy.replay_rate
    # The lock on its pace makes this the only worker that releases this task now.
    ReplayPace.objects.get_or_create(task=task)
    pace = ReplayPace.objects.filter(task=task).select_for_update(skip_locked=True).first()
    if pace is None:
        return 0
    since, allowed = _allowance(pace, rate)
    items = replays.waiting(replay_id).filter(task=task).order_by("pk")
    accepted = dict(items.values_list("letter", "cause")[: min(allowed, limit)])
    if not (letter_ids := list(accepted)):
        return 0

    released = []
    letters = replays.letters(letter_ids)
    for verdict in verdicts.for_replay(letters, state=DeadLetter.State.REPLAYING):
        # Later jobs with its ordering key may have run since the preview.
        is_newly_overtaken = (
            verdict.cause is verdicts.Cause.OVERTAKEN and not accepted[verdict.letter]
        )
        if verdict.is_blocked or is_newly_overtaken:
            replays.block(verdict.letter, str(verdict.cause), verdict.other_job)
        else:
            released.append(verdict.letter)
    replays.release(released)
    ReplayPace.objects.filter(pk=pace.pk).update(spent_until=since + len(released) / rate)
    return len(letter_ids)


def _allowance(pace: ReplayPace, rate: float) -> tuple[float, int]:
    """Return the time from which the rate is unspent, and how many jobs that allows."""
    now = db.now()
    # Unused time is saved for a second at most, so a pause does not end in a flood. A slow rate
    # needs longer to save up for one job, and a little more so that rounding cannot starve it.
    since = max(pace.spent_until, now - max(1.0, 1 / rate) - 0.001)
    return since, int(min((now - since) * rate, BATCH)) if now > since else 0


def _unfinished() -> list[tuple[int, bool, bool, bool]]:
    """Return each unfinished replay as (id, is due, has waiting items, has unended items)."""
    found: QuerySet[Replay] = Replay.objects.filter(finished_at=None).annotate(is_due=_IS_DUE)
    found = found.exclude(state=Replay.State.PREPARING)
    columns = ("pk", "is_due", _has_items("waiting"), _has_items(*UNENDED))
    return list(found.order_by("pk").values_list(*columns))


def _has_items(*states: str) -> Exists:
    return Exists(ReplayItem.objects.filter(replay=OuterRef("pk"), state__in=states))
