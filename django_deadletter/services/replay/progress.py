"""Read how far replays have come."""

from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.utils.translation import gettext as _

from ...models import Attempt, DeadLetter, Replay, ReplayItem
from ...models.replay import UNENDED
from ...store.dead_letters import replays
from .. import roles
from ..exceptions import Refused
from ..visibility import visible

_STOPPED = (Replay.State.HALTED, Replay.State.PAUSED, Replay.State.AWAITING_APPROVAL)


def find(replay_id: int, among: QuerySet[Replay] | None = None) -> Replay:
    if found := (replays.with_progress() if among is None else among).filter(pk=replay_id).first():
        return found
    raise Refused(_("There is no replay %(id)s.") % {"id": replay_id})


def phase(replay: Replay) -> tuple[str, str]:
    """Return a replay's state and its label. One that waits for its time is "scheduled"."""
    if replay.state == Replay.State.RUNNING and not getattr(replay, "has_started", True):
        return "scheduled", _("Scheduled")
    return replay.state, replay.get_state_display()


def why_waiting(letter: DeadLetter) -> str:
    """Return why the replay that has this dead letter has not run it, or nothing if it has."""
    item = ReplayItem.objects.filter(letter=letter, state=ReplayItem.State.WAITING)
    if (replay := replays.with_progress().filter(pk__in=item.values("replay")).first()) is None:
        return ""
    text = _("It has not run again yet. Replay %(id)s has it: %(why)s.")
    return text % {"id": replay.pk, "why": replay.standstill or _("waiting for its turn")}


def outcomes(replay_id: int) -> dict[str, int]:
    """Return how many of a replay's items are in each state."""
    rows = ReplayItem.objects.filter(replay=replay_id).values_list("state")
    return dict.fromkeys(ReplayItem.State.values, 0) | dict(rows.annotate(count=Count("*")))


def ended(counts: dict[str, int]) -> int:
    return sum(count for state, count in counts.items() if state not in UNENDED)


def why_halted(replay: Replay) -> str:
    text = _("%(failed)s of the last %(tried)s jobs failed their first attempt.")
    return text % {"failed": replay.halt_failed, "tried": replay.halt_tried}


def open_again(replay: Replay) -> int:
    """
    Return how many of a replay's dead letters are open again.

    Even a replay that ends well may leave some, such as a canary that halted it.
    """
    return DeadLetter.objects.filter(replay_items__replay=replay, state="open").count()


def latest_failures(replay: Replay, limit: int) -> list[tuple[int, Attempt]]:
    """Return the jobs that failed last, as (dead letter id, first attempt in this replay)."""
    items = ReplayItem.objects.filter(replay=replay, released_at__isnull=False)
    failed = items.filter(was_retried=True) | items.filter(state__in=["failed_same", "failed_new"])
    first = Attempt.objects.filter(
        job=OuterRef("letter__job"), finished_at__gte=OuterRef("released_at")
    ).order_by("pk")
    latest = failed.order_by("-released_at", "-pk")[:limit]
    ids = dict(latest.values_list("letter", Subquery(first.values("pk")[:1])))
    attempts = Attempt.objects.defer("causes", "traceback", "log").in_bulk(ids.values())
    return [(letter, attempts[pk]) for letter, pk in ids.items() if pk]


def stopped(user: roles.User, limit: int) -> list[Replay]:
    """
    Return the replays that wait for a person, newest first.

    Their dead letters count as being replayed, yet nothing runs.
    """
    if not roles.may(user, "view_replay"):
        return []
    found = Replay.objects.filter(finished_at=None, state__in=_STOPPED)
    return list(visible(user, found).order_by("-pk")[:limit])
