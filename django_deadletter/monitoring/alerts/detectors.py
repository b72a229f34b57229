"""
Every kind of alert, with the detector that finds it in the database.

Maintenance runs every detector, and every channel takes every kind. A detector must only read while
nothing is wrong. An alert must hold no argument, no key that is made from arguments, and no error's
text. CONTRIBUTING.md has the steps to add a kind.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import Enum
from functools import partial
from typing import Any

from django.db.models import Count, Exists, F, Max, Min, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce, Now

from ...core.conf import config
from ...core.timings import timings
from ...errors import Category
from ...models import (
    BulkDecision,
    DeadLetter,
    FailureGroup,
    Job,
    Key,
    Replay,
    ReplayItem,
    Schedule,
    Watch,
)
from ...models.base import as_aware, as_local
from ...policy.definitions import find_definition
from ...services.bulk import decisions
from ...services.pausing import name_of
from ...store import alerts, counters, db, pauses
from .. import health, trends, waits
from ..inspection import next_steps
from .alert import Alert, link
from .storing import MOST_PER_CALL, store_due, store_once

# The time between reminders of a problem that waits for a person and is not getting worse.
_DAY = 24 * 3600.0
_OPEN = Q(state=DeadLetter.State.OPEN)

# It returns how many alerts it has stored.
Detect = Callable[[], int]


class Interval(Enum):
    """The time between two runs of a detector, in leases. A lease is 30 seconds by default."""

    FASTEST = 0.5
    FAST = 1
    MEDIUM = 2
    SLOW = 10
    SLOWEST = 20

    @property
    def seconds(self) -> float:
        return float(self.value) * timings().lease


@dataclass(frozen=True)
class Detector:
    kinds: tuple[str, ...]
    detect: Detect
    interval: Interval


DETECTORS: list[Detector] = []


def detector(*kinds: str, interval: Interval) -> Callable[[Detect], Detect]:
    """Declare kinds of alert, and have maintenance run the decorated function to find them."""

    def register(detect: Detect) -> Detect:
        DETECTORS.append(Detector(kinds, detect, interval))
        return detect

    return register


@detector("new_group", "regression", "growing_group", "effect_in_doubt", interval=Interval.FASTEST)
def failure_groups() -> int:
    """Alert about each failure group that has had deaths since its last alert."""
    alerts.forget_pruned_groups()
    watch = Watch.objects.filter(topic="group", subject=OuterRef("pk"))
    grown = FailureGroup.objects.annotate(
        reported=Coalesce(Subquery(watch.values("mark")), 0, output_field=Watch.mark.field),
        reported_at=Subquery(watch.values("moved_at")),
    ).alias(quiet_until=Subquery(watch.values("quiet_until")))
    due = Q(reported=0) | Q(regressed_at__gt=F("reported_at")) | Q(quiet_until__lte=Now())
    interval, raised = config().ALERT_DIGEST_INTERVAL, 0
    for group in grown.filter(due).exclude(deaths=F("reported"))[:MOST_PER_CALL]:
        alert = _group_alert(group, group.reported, group.reported_at)
        raised += store_once(
            alert, "group", group.pk, interval, group.reported, group.deaths, urgent=True
        )
    return raised


def _group_alert(group: FailureGroup, reported: int, reported_at: datetime | None) -> Alert:
    if group.category == Category.EFFECT_IN_DOUBT:
        kind, words = "effect_in_doubt", "An effect is in doubt"
    elif reported_at is None:
        kind, words = "new_group", "A new failure"
    elif group.regressed_at and group.regressed_at > reported_at:
        kind, words = "regression", "A failure is back"
    else:
        kind, words = "growing_group", "A failure goes on"
    letters, count = DeadLetter.objects.filter(fingerprint=group.pk), group.deaths - reported
    numbers = f"{count} {'more ' if reported else ''}dead, {letters.filter(_OPEN).count()} open"
    return Alert(
        kind,
        f"{words} in {group.task}: {group.error_type} ({numbers})",
        count,
        as_aware(group.first_seen_at),
        link("deadletter_group", group.pk),
        task=group.task,
        owner=group.owner,
        **{"category": group.category, **_example_fields(letters.order_by("-died_at", "-pk"))},
    )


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
        example = _example_fields(letters.order_by("-died_at", "-pk"), "task", "owner")
        summary, since = f"Replay {replay.pk} {words}", as_aware(replay.state_changed_at)
        if replay.state == Replay.State.RUNNING and (held := next_steps.for_replay(replay)):
            summary += f". {held.removesuffix('.')}"
        page = link("replay_change", replay.pk)
        return Alert(kind, summary, replay.items.count(), since, page, **example)

    # A running replay is idle if its canary waits at the gate, for a pause or for another dead job.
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
    # The subject includes the time, so a replay that is resumed and halts again alerts anew.
    problems = {f"{r.pk} {as_aware(r.state_changed_at)}": partial(describe, r) for r in waiting}
    return store_due("replay", problems, _DAY)


@detector("bulk_unfinished", interval=Interval.FAST)
def unfinished_decisions() -> int:
    """Alert about each bulk action that the workers should long have finished."""

    def describe(bulk: BulkDecision) -> Alert:
        event, page = bulk.event, link("auditevent_change", bulk.pk)
        summary = f"A bulk action has not finished: {event.label} ({bulk.shortfall})"
        return Alert("bulk_unfinished", summary, bulk.total, as_aware(event.at), page)

    late = decisions.unfinished().filter(event__at__lt=as_local(_ago(config().ALERT_PAUSE_AGE)))
    problems = {str(b.pk): partial(describe, b) for b in late.defer("selection", "choices")}
    return store_due("bulk", problems, _DAY)


@detector("stalled_queue", interval=Interval.FAST)
def stalled_queues() -> int:
    def describe(stall: health.Stall) -> Alert:
        summary = f"The queue {stall.queue} is stalled ({stall.jobs} stuck). {stall.explanation}"
        page = link("job_changelist", queue=stall.queue)
        since = _ago(stall.seconds)
        return Alert("stalled_queue", summary, stall.jobs, since, page, queue=stall.queue)

    problems = {stall.queue: partial(describe, stall) for stall in health.stalled_queues()}
    return store_due("stall", problems, config().ALERT_DIGEST_INTERVAL)


@detector("breaker_tripped", interval=Interval.FAST)
def tripped_breakers() -> int:
    """Alert once for all of a task's new trips, because each tenant may have its own breaker."""
    trips = defaultdict(list)
    tripped = pauses.in_force().filter(kind=Key.Kind.LIMIT)
    for task, at in tripped.values_list("task", "paused_at"):
        # A watch's mark is an integer, so the times are in microseconds.
        trips[task].append(int((at or 0) * 1e6))
    if not trips:
        return 0
    reported = dict(Watch.objects.filter(topic="breaker").values_list("subject", "mark"))
    raised = 0
    for task, times in trips.items():
        seen = reported.get(task, 0)
        if new := [at for at in times if at > seen]:
            definition = find_definition(task)
            alert = Alert(
                "breaker_tripped",
                f"Breakers of {definition.name} have tripped: {len(new)}. Their jobs wait",
                len(new),
                datetime.fromtimestamp(min(new) / 1e6, UTC),
                link("pause_changelist"),
                task=definition.name,
                owner=definition.policy.owner,
            )
            raised += store_once(alert, "breaker", task, 0, seen, max(new), urgent=True)
    return raised


@detector("ordering_key_stopped", interval=Interval.FAST)
def stopped_ordering_keys() -> int:
    def describe(count: int, latest: int) -> Alert:
        letter = DeadLetter.objects.get(pk=latest)
        return Alert(
            "ordering_key_stopped",
            f"Ordering keys of {letter.task} have stopped behind a dead job: {count}",
            count,
            as_aware(letter.died_at),
            link("deadletter_change", latest) if count == 1 else link("pause_changelist"),
            task=letter.task,
            queue=letter.queue,
            job_id=letter.job_id,
            attempt=Job.objects.values_list("attempts", flat=True).get(pk=letter.job_id),
            category=letter.category,
            owner=letter.owner,
        )

    rows = waits.stopping_letters().values_list("task").annotate(n=Count("*"), latest=Max("pk"))
    problems = {task: partial(describe, count, latest) for task, count, latest in rows}
    return store_due("ordering", problems, config().ALERT_DIGEST_INTERVAL)


@detector("skipped_rise", interval=Interval.MEDIUM)
def skipped_jobs() -> int:
    """Alert about each task that skips over twice as many jobs as in the previous period."""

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
    problems, ended = {}, []
    for task, total in totals.items():
        start = periods.get(task) or Watch(mark=0, gain=0, moved_at=now, quiet_until=now)
        count = total - start.mark
        if count >= config().ALERT_SKIPPED and count > 2 * start.gain:
            problems[task] = partial(describe, task, count, start.gain, as_aware(start.moved_at))
        if as_aware(start.quiet_until) <= now:
            ended.append((task, period, start.mark, total))
    raised = store_due("skips", problems, period)
    for arguments in ended:
        with db.transaction():
            alerts.move_watch("skip_period", *arguments)
    return raised


@detector("overdue_tick", interval=Interval.SLOW)
def overdue_ticks() -> int:
    def describe(task: str, owner: str, next_at: float) -> Alert:
        summary = f"A tick of {task} cannot be enqueued. The workers' log says why"
        since = datetime.fromtimestamp(next_at, UTC)
        page = link("schedule_changelist")
        return Alert("overdue_tick", summary, 1, since, page, task=task, owner=owner)

    # A worker saw these after they were due, so they are in the code and not about to catch up.
    overdue = Schedule.objects.filter(seen_at__gt=F("next_at") + config().STALL_AFTER)
    rows = overdue.values_list("task", "owner", "next_at")
    return store_due("tick", {row[0]: partial(describe, *row) for row in rows}, _DAY)


@detector("long_pause", interval=Interval.SLOW)
def long_pauses() -> int:
    def describe(key: Key) -> Alert:
        name, is_task = name_of(key), key.kind != Key.Kind.QUEUE_PAUSE
        what = "The task" if is_task else "The queue"
        if key.kind == Key.Kind.LIMIT:
            what = "A breaker of"
        waiting = sum(p.waiting for p in waits.holds() if (p.key.kind, p.name) == (key.kind, name))
        return Alert(
            "long_pause",
            f"{what} {name} is still paused ({waiting} waiting)",
            waiting,
            datetime.fromtimestamp(key.paused_at or 0, UTC),
            link("pause_changelist"),
            task=name if is_task else "",
            queue="" if is_task else name,
            owner=find_definition(name).policy.owner if is_task else "",
        )

    old = pauses.in_force().filter(paused_at__lt=db.now() - config().ALERT_PAUSE_AGE)
    # The subject includes the time, so a later pause alerts anew. A task's breakers share one.
    since = {key: "" if key.kind == Key.Kind.LIMIT else key.paused_at for key in old}
    problems = {f"{k.kind} {name_of(k)} {at}": partial(describe, k) for k, at in since.items()}
    return store_due("pause", problems, _DAY)


@detector("old_dead_letter", interval=Interval.SLOWEST)
def old_letters() -> int:
    before = as_local(_ago(config().ALERT_OPEN_AGE))
    # The age counts from the first death, so that a failed replay does not reset it.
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
            **_example_fields(old.filter(task=task, owner=owner).order_by("created_at", "pk")),
        )

    rows = old.values_list("task", "owner").annotate(count=Count("*"), since=Min("created_at"))
    return store_due("old", {f"{row[0]} {row[1]}": partial(describe, *row) for row in rows}, _DAY)


# Keep this detector last, so that one pass also reports what it has just held back.
@detector("held_back", interval=Interval.FAST)
def held_back() -> int:
    """Send a count of the alerts that were past the cap: at once, and then in each interval."""
    raised = 0
    for watch in Watch.objects.filter(topic="held", mark__gt=0, quiet_until__lte=Now()):
        kind, _, owner = watch.subject.partition(" ")
        summary = f"More {kind} alerts were held back: {watch.mark}. The log has each"
        page = link("overview_changelist")
        alert = Alert("held_back", summary, watch.mark, as_aware(watch.moved_at), page, owner=owner)
        raised += store_once(
            alert, "held", watch.subject, config().ALERT_DIGEST_INTERVAL, watch.mark
        )
    return raised


def _example_fields(letters: Any, *more: str) -> dict[str, Any]:
    """Return the first of these dead letters as fields of an alert."""
    first = letters.values("job_id", "queue", "category", *more, attempt=F("job__attempts"))
    return first.first() or {}


def _ago(seconds: float) -> datetime:
    return trends.now() - timedelta(seconds=seconds)
