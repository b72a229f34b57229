"""Alerts about replays and bulk actions that have not finished."""

from functools import partial

from django.db.models import Exists, OuterRef, Q

from ....core.conf import config
from ....models import (
    BulkDecision,
    DeadLetter,
    Replay,
    ReplayItem,
)
from ....models.base import as_aware, as_local
from ....services.bulk import decisions
from ...inspection import next_steps
from ..alert import Alert, link
from ..storing import store_due
from .base import DAY, Interval, ago, detector, example_fields


@detector("replay_halted", "approval_waiting", "replay_idle", interval=Interval.FAST)
def waiting_replays() -> int:
    """Alert about each replay that has halted, needs approval or has long been idle."""
    kinds = {
        Replay.State.HALTED.value: ("replay_halted", "has halted, because its jobs failed again"),
        Replay.State.AWAITING_APPROVAL.value: ("approval_waiting", "waits for approval"),
        Replay.State.PAUSED.value: ("replay_idle", "is still paused"),
        Replay.State.RUNNING.value: ("replay_idle", "has released no job for a long time"),
    }

    def describe(replay: Replay) -> Alert:
        kind, words = kinds[replay.state]
        letters = DeadLetter.objects.filter(replay_items__replay=replay)
        example = example_fields(letters.order_by("-died_at", "-pk"), "task", "owner")
        summary, since = f"Replay {replay.pk} {words}", as_aware(replay.state_changed_at)
        if replay.state == Replay.State.RUNNING and (held := next_steps.for_replay(replay)):
            summary += f". {held.removesuffix('.')}"
        page = link("replay_change", replay.pk)
        return Alert(kind, summary, replay.items.count(), since, page, **example)

    # A running replay is idle if its canary waits at the gate, for a pause or for another dead job.
    long_ago = as_local(ago(config().ALERT_PAUSE_AGE))
    items = ReplayItem.objects.filter(replay=OuterRef("pk"))
    idle = Q(
        Exists(items.filter(state=ReplayItem.State.WAITING)),
        ~Exists(items.filter(released_at__gte=long_ago)),
        state_changed_at__lt=long_ago,
        start_at__lt=long_ago,
    )
    at_once = Q(state__in=[Replay.State.HALTED, Replay.State.AWAITING_APPROVAL])
    waiting = Replay.objects.filter(at_once | idle, finished_at=None, state__in=kinds)
    # The subject includes the time, so a replay that is resumed and halts again alerts anew.
    problems = {f"{r.pk} {as_aware(r.state_changed_at)}": partial(describe, r) for r in waiting}
    return store_due("replay", problems, DAY)


@detector("bulk_unfinished", interval=Interval.FAST)
def unfinished_decisions() -> int:
    """Alert about each bulk action that the workers should long have finished."""

    def describe(bulk: BulkDecision) -> Alert:
        event, page = bulk.event, link("auditevent_change", bulk.pk)
        summary = f"A bulk action has not finished: {event.label} ({bulk.shortfall})"
        return Alert("bulk_unfinished", summary, bulk.total, as_aware(event.at), page)

    late = decisions.unfinished().filter(event__at__lt=as_local(ago(config().ALERT_PAUSE_AGE)))
    problems = {str(b.pk): partial(describe, b) for b in late.defer("selection", "choices")}
    return store_due("bulk", problems, DAY)
