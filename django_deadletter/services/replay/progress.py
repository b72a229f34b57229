"""How far replays have come."""

from django.db.models import Count, Q, QuerySet
from django.db.models.functions import Now
from django.utils.translation import gettext as _

from ...models import Replay, ReplayItem
from ...models.replay import UNENDED
from ..decisions import Refused

HAS_STARTED = Q(start_at__lte=Now())


def replays() -> QuerySet[Replay]:
    return Replay.objects.annotate(has_started=HAS_STARTED)


def find(replay_id: int, among: QuerySet[Replay] | None = None) -> Replay:
    if found := (replays() if among is None else among).filter(pk=replay_id).first():
        return found
    raise Refused(_("There is no replay %(id)s.") % {"id": replay_id})


def phase(replay: Replay) -> tuple[str, str]:
    """Its state and that state's label. One that waits for its time is not called running."""
    if replay.state == Replay.State.RUNNING and not getattr(replay, "has_started", True):
        return "scheduled", _("Scheduled")
    return replay.state, replay.get_state_display()


def outcomes(replay_id: int) -> dict[str, int]:
    """How many of its items are in each state."""
    rows = ReplayItem.objects.filter(replay=replay_id).values_list("state")
    return dict.fromkeys(ReplayItem.State.values, 0) | dict(rows.annotate(count=Count("*")))


def ended(counts: dict[str, int]) -> int:
    return sum(count for state, count in counts.items() if state not in UNENDED)


def why_halted(replay: Replay) -> str:
    text = _("%(failed)s of the last %(tried)s jobs failed their first attempt.")
    return text % {"failed": replay.halt_failed, "tried": replay.halt_tried}
