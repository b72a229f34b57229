"""Alerts about dead letters and skipped jobs."""

from collections import Counter
from datetime import datetime
from functools import partial

from django.db.models import Count, F, Min, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce, Now

from ....core.conf import config
from ....errors import Category
from ....models import (
    DeadLetter,
    FailureGroup,
    Watch,
)
from ....models.base import as_aware, as_local
from ....policy.definitions import find_definition
from ....store import alerts, counters, db
from ... import trends
from ..alert import Alert, link
from ..storing import MOST_PER_CALL, store_due, store_once
from .base import DAY, OPEN, Interval, ago, detector, example_fields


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
    numbers = f"{count} {'more ' if reported else ''}dead, {letters.filter(OPEN).count()} open"
    return Alert(
        kind,
        f"{words} in {group.task}: {group.error_type} ({numbers})",
        count,
        as_aware(group.first_seen_at),
        link("deadletter_group", group.pk),
        task=group.task,
        owner=group.owner,
        **{"category": group.category, **example_fields(letters.order_by("-died_at", "-pk"))},
    )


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


@detector("old_dead_letter", interval=Interval.SLOWEST)
def old_letters() -> int:
    before = as_local(ago(config().ALERT_OPEN_AGE))
    # The age counts from the first death, so that a failed replay does not reset it.
    old = DeadLetter.objects.filter(OPEN, created_at__lt=before)

    def describe(task: str, owner: str, count: int, since: datetime) -> Alert:
        return Alert(
            "old_dead_letter",
            f"Dead letters of {task} have been left open: {count}",
            count,
            as_aware(since),
            link("deadletter_changelist", state="open", task=task),
            task=task,
            owner=owner,
            **example_fields(old.filter(task=task, owner=owner).order_by("created_at", "pk")),
        )

    rows = old.values_list("task", "owner").annotate(count=Count("*"), since=Min("created_at"))
    return store_due("old", {f"{row[0]} {row[1]}": partial(describe, *row) for row in rows}, DAY)
