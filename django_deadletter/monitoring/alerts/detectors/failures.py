"""Alerts about dead letters and skipped jobs."""

from collections import Counter, defaultdict
from datetime import datetime
from functools import partial
from typing import Any

from django.db.models import Case, Count, Min, OuterRef, Q, Subquery, Value, When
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
from ..storing import FLOOD, MOST_PER_CALL, hold_back, store_due, store_once
from .base import DAY, OPEN, Interval, ago, detector, example_fields

_IN_DOUBT = Q(category=Category.EFFECT_IN_DOUBT)
# The most groups that one run reads. It counts a flood of this size in a few seconds.
_MOST_GROUPS = 100_000
_WORDS = {
    "effect_in_doubt": "An effect is in doubt",
    "new_group": "A new failure",
    "regression": "A failure is back",
    "growing_group": "A failure goes on",
}


@detector("effect_in_doubt", interval=Interval.FASTEST)
def doubts() -> int:
    """Alert about doubts first and apart from other groups, so that no flood delays them."""
    return _alert_about(FailureGroup.objects.filter(_IN_DOUBT))


@detector("new_group", "regression", "growing_group", interval=Interval.FASTEST)
def failure_groups() -> int:
    alerts.forget_pruned_groups()
    return _alert_about(FailureGroup.objects.exclude(_IN_DOUBT))


def _alert_about(groups: Any) -> int:
    """Alert about each of these failure groups that has had deaths since its last alert."""
    watch = Watch.objects.filter(topic="group", subject=OuterRef("pk"))
    news = Case(
        When(mark=OuterRef("deaths"), then=Value("")),
        When(moved_at__lt=OuterRef("regressed_at"), then=Value("regression")),
        When(quiet_until__lte=Now(), then=Value("growing_group")),
        default=Value(""),
    )
    due = groups.annotate(
        news=Coalesce(Subquery(watch.values(news=news)), Value("new_group")),
        reported=Coalesce(Subquery(watch.values("mark")), 0, output_field=Watch.mark.field),
    ).exclude(news="")
    found = defaultdict(list)
    rows = due.values_list("category", "news", "owner", "pk", "reported", "deaths")
    for category, kind, owner, pk, reported, deaths in rows[:_MOST_GROUPS]:
        is_doubt = category == Category.EFFECT_IN_DOUBT
        found["effect_in_doubt" if is_doubt else kind, owner].append((pk, reported, deaths))

    interval, raised, singly = config().ALERT_DIGEST_INTERVAL, 0, []
    for (kind, owner), marks in found.items():
        if len(marks) > FLOOD:
            raised += bool(hold_back(kind, owner, "group", marks, interval))
        else:
            singly += [(kind, pk, reported) for pk, reported, _ in marks]
    for kind, pk, reported in singly[:MOST_PER_CALL]:
        if group := groups.filter(pk=pk).first():
            alert = _group_alert(kind, group, reported)
            raised += store_once(alert, "group", pk, interval, reported, group.deaths, urgent=True)
    return raised


def _group_alert(kind: str, group: FailureGroup, reported: int) -> Alert:
    letters, count = DeadLetter.objects.filter(fingerprint=group.pk), group.deaths - reported
    numbers = f"{count} {'more ' if reported else ''}dead, {letters.filter(OPEN).count()} open"
    return Alert(
        kind,
        f"{_WORDS[kind]} in {group.task}: {group.error_type} ({numbers})",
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
