"""Carries confirmed replays out. Every worker calls it, and it keeps nothing between passes."""

from collections.abc import Collection

from django.db.models import Exists, OuterRef, QuerySet
from django.db.models.functions import Now

from ..models import DeadLetter, Replay, ReplayItem, ReplayPace
from ..models.replay import UNENDED
from ..policy.definitions import find_definition
from ..store import db, replays
from . import verdicts

# The most items of one task in one pass, and so in one transaction.
BATCH = 1000


def drive() -> int:
    """One bounded pass. Returns how many items it moved and replays it finished."""
    started = list(_started().values_list("pk", _has_items("waiting"), _has_items(*UNENDED)))
    moved = 0
    if any(waiting for _, waiting, _ in started):
        for task in list(_due_items().values_list("task", flat=True).distinct()):
            moved += _release(task)
    for replay_id in (pk for pk, _, unended in started if not unended):
        with db.transaction():
            moved += _started().filter(pk=replay_id).update(finished_at=Now())
    return moved


def has_work(queues: Collection[str]) -> bool:
    """Whether `drive` has something to do now for these queues. No queues means all."""
    items = _due_items().filter(letter__queue__in=queues) if queues else _due_items()
    return items.exists() or _started().exclude(_has_items(*UNENDED)).exists()


def _release(task: str) -> int:
    rate = find_definition(task).policy.replay_rate
    with db.transaction():
        # The lock on its pace makes this the only worker that releases this task now.
        ReplayPace.objects.get_or_create(task=task)
        pace = ReplayPace.objects.filter(task=task).select_for_update(skip_locked=True).first()
        if pace is None:
            return 0
        since, allowed = _allowance(pace, rate)
        items = _due_items().filter(task=task).order_by("pk").select_for_update(no_key=True)
        letter_ids = list(items.values_list("letter", flat=True)[:allowed])
        if not letter_ids:
            return 0

        released = []
        letters = replays.letters(letter_ids)
        for verdict in verdicts.for_replay(letters, state=DeadLetter.State.REPLAYING):
            if verdict.is_blocked:
                replays.block(verdict.letter, str(verdict.cause), verdict.other_job)
            else:
                released.append(verdict.letter)
        replays.release(released)
        ReplayPace.objects.filter(pk=pace.pk).update(spent_until=since + len(released) / rate)
    return len(letter_ids)


def _allowance(pace: ReplayPace, rate: float) -> tuple[float, int]:
    """From when the rate is unspent, and how many jobs that pays for."""
    now = db.now()
    # Unused time is saved for a second at most, so a pause does not end in a flood. A slow rate
    # needs longer to save up for one job, and a little more so that rounding cannot starve it.
    since = max(pace.spent_until, now - max(1.0, 1 / rate) - 0.001)
    return since, int(min((now - since) * rate, BATCH)) if now > since else 0


def _started() -> QuerySet[Replay]:
    return Replay.objects.filter(finished_at=None, start_at__lte=Now())


def _due_items() -> QuerySet[ReplayItem]:
    return ReplayItem.objects.filter(state=ReplayItem.State.WAITING, replay__in=_started())


def _has_items(*states: str) -> Exists:
    return Exists(ReplayItem.objects.filter(replay=OuterRef("pk"), state__in=states))
