"""
What is worth an alert. Each detector reads the database, and returns how many alerts it raised.

For a new one, give `remind` the subjects in trouble, and add a line to `DETECTORS`.
"""

from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from django.db.models import Count, Exists, F, Min, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce, Now

from ...core.conf import config
from ...errors import Category
from ...models import DeadLetter, FailureGroup, Replay, ReplayItem, Schedule, Watch
from ...models.base import as_aware, as_local
from ...policy.definitions import find_definition
from ...store import alerts, counters, db
from .. import health, trends
from . import flow
from .alert import Alert, link
from .raising import DAILY, MOST_AT_ONCE, held_back, remind, store

_OPEN = Q(state=DeadLetter.State.OPEN)


def failure_groups() -> int:
    alerts.forget_pruned_groups()
    watch = Watch.objects.filter(topic="group", subject=OuterRef("pk"))
    grown = FailureGroup.objects.annotate(
        told=Coalesce(Subquery(watch.values("mark")), 0, output_field=Watch.mark.field),
        told_at=Subquery(watch.values("moved_at")),
    ).alias(quiet_until=Subquery(watch.values("quiet_until")))
    due = Q(told=0) | Q(regressed_at__gt=F("told_at")) | Q(quiet_until__lte=Now())
    pace, raised = config().ALERT_DIGEST_INTERVAL, 0
    for group in grown.filter(due).exclude(deaths=F("told"))[:MOST_AT_ONCE]:
        alert = _about_group(group, group.told, group.told_at)
        raised += store(alert, "group", group.pk, pace, group.told, group.deaths, urgent=True)
    return raised


def _about_group(group: FailureGroup, told: int, told_at: datetime | None) -> Alert:
    if group.category == Category.EFFECT_IN_DOUBT:
        kind, words = "effect_in_doubt", "An effect is in doubt"
    elif told_at is None:
        kind, words = "new_group", "A new failure"
    elif group.regressed_at and group.regressed_at > told_at:
        kind, words = "regression", "A failure is back"
    else:
        kind, words = "growing_group", "A failure goes on"
    letters, count = DeadLetter.objects.filter(fingerprint=group.pk), group.deaths - told
    numbers = f"{count} {'more ' if told else ''}dead, {letters.filter(_OPEN).count()} open"
    return Alert(
        kind,
        f"{words} in {group.task}: {group.error_type} ({numbers})",
        count,
        as_aware(group.first_seen_at),
        link("deadletter_group", group.pk),
        task=group.task,
        owner=group.owner,
        **{"category": group.category, **_example(letters.order_by("-died_at", "-pk"))},
    )


def old_letters() -> int:
    before = as_local(_ago(config().ALERT_OPEN_AGE))
    # From the first death, so that a replay which fails does not start the wait again.
    old = DeadLetter.objects.filter(_OPEN, created_at__lt=before)

    def describe(task: str, owner: str, count: int, since: datetime) -> Alert:
        return Alert(
            "old_dead_letter",
            f"Dead letters of {task} have been left open: {count}",
            count,
            as_aware(since),
            link("deadletter_changelist", state="open", task=task),
            task=task,
            owner=owner,
            **_example(old.filter(task=task, owner=owner).order_by("created_at", "pk")),
        )

    rows = old.values_list("task", "owner").annotate(count=Count("*"), since=Min("created_at"))
    return remind("old", {f"{row[0]} {row[1]}": partial(describe, *row) for row in rows}, DAILY)


def waiting_replays() -> int:
    kinds = {
        Replay.State.HALTED.value: ("replay_halted", "has halted, because its jobs failed again"),
        Replay.State.AWAITING_APPROVAL.value: ("approval_waiting", "waits for approval"),
        Replay.State.PAUSED.value: ("replay_idle", "is still paused"),
        Replay.State.RUNNING.value: ("replay_idle", "has released no job for a long time"),
    }

    def describe(replay: Replay) -> Alert:
        kind, words = kinds[replay.state]
        letters = DeadLetter.objects.filter(replay_items__replay=replay)
        example = _example(letters.order_by("-died_at", "-pk"), "task", "owner")
        summary, since = f"Replay {replay.pk} {words}", as_aware(replay.state_changed_at)
        page = link("replay_change", replay.pk)
        return Alert(kind, summary, replay.items.count(), since, page, **example)

    # Its canary may be waiting at the gate, for a pause or for another dead job.
    long_ago = as_local(_ago(config().ALERT_PAUSE_AGE))
    items = ReplayItem.objects.filter(replay=OuterRef("pk"))
    idle = Q(
        Exists(items.filter(state=ReplayItem.State.WAITING)),
        ~Exists(items.filter(released_at__gte=long_ago)),
        state_changed_at__lt=long_ago,
        start_at__lt=long_ago,
    )
    at_once = Q(state__in=[Replay.State.HALTED, Replay.State.AWAITING_APPROVAL])
    waiting = Replay.objects.filter(at_once | idle, finished_at=None, state__in=kinds)
    # With the time in it, a replay that is resumed and halts again is news.
    troubles = {f"{r.pk} {as_aware(r.state_changed_at)}": partial(describe, r) for r in waiting}
    return remind("replay", troubles, DAILY)


def stalled_queues() -> int:
    def describe(stall: health.Stall) -> Alert:
        summary = f"The queue {stall.queue} is stalled ({stall.jobs} stuck). {stall.explanation}"
        page = link("job_changelist", queue=stall.queue)
        since = _ago(stall.seconds)
        return Alert("stalled_queue", summary, stall.jobs, since, page, queue=stall.queue)

    troubles = {stall.queue: partial(describe, stall) for stall in health.stalled_queues()}
    return remind("stall", troubles, config().ALERT_DIGEST_INTERVAL)


def overdue_ticks() -> int:
    def describe(task: str, owner: str, next_at: float) -> Alert:
        summary = f"A tick of {task} cannot be enqueued. The workers' log says why"
        since = datetime.fromtimestamp(next_at, UTC)
        page = link("schedule_changelist")
        return Alert("overdue_tick", summary, 1, since, page, task=task, owner=owner)

    # A worker has looked at it since, so it is neither gone from the code nor about to catch up.
    overdue = Schedule.objects.filter(seen_at__gt=F("next_at") + config().STALL_AFTER)
    rows = overdue.values_list("task", "owner", "next_at")
    return remind("tick", {row[0]: partial(describe, *row) for row in rows}, DAILY)


def skipped_jobs() -> int:
    """Each task's skips in this period, against those in the period before."""

    def describe(task: str, count: int, usual: int, since: datetime) -> Alert:
        summary = f"More jobs of {task} are skipped: {count}, up from {usual}"
        page = link("job_changelist", state__exact="skipped", task=task)
        owner = find_definition(task).policy.owner
        return Alert("skipped_rise", summary, count, since, page, task=task, owner=owner)

    totals: Counter[str] = Counter()
    for (name, *labels), amount in counters.totals().items():
        if name == "skipped":
            totals[labels[0]] += int(amount)
    if not totals:
        return 0
    period, now = config().ALERT_DIGEST_INTERVAL, trends.now()
    periods = {watch.subject: watch for watch in Watch.objects.filter(topic="skip_period")}
    troubles, ended = {}, []
    for task, total in totals.items():
        start = periods.get(task) or Watch(mark=0, gain=0, moved_at=now, quiet_until=now)
        count = total - start.mark
        if count >= config().ALERT_SKIPPED and count > 2 * start.gain:
            troubles[task] = partial(describe, task, count, start.gain, as_aware(start.moved_at))
        if as_aware(start.quiet_until) <= now:
            ended.append((task, period, start.mark, total))
    raised = remind("skips", troubles, period)
    for arguments in ended:
        with db.transaction():
            alerts.move_watch("skip_period", *arguments)
    return raised


def _example(letters: Any, *more: str) -> dict[str, Any]:
    """The first of these dead letters, as an alert's fields."""
    first = letters.values("job_id", "queue", "category", *more, attempt=F("job__attempts"))
    return first.first() or {}


def _ago(seconds: float) -> datetime:
    return trends.now() - timedelta(seconds=seconds)


# Each with the leases between two looks.
DETECTORS: list[tuple[Callable[[], int], float]] = [
    (failure_groups, 0.5),
    (waiting_replays, 1),
    (stalled_queues, 1),
    (flow.tripped_breakers, 1),
    (flow.stopped_ordering_keys, 1),
    (skipped_jobs, 2),
    (overdue_ticks, 10),
    (flow.long_pauses, 10),
    (old_letters, 20),
    (held_back, 1),
]
