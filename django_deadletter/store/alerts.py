"""The rows behind alerts: what people have been told, and what is still to be sent."""

import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from django.db.models import Exists, OuterRef, QuerySet
from django.db.models.functions import Now

from ..models import AlertDelivery, FailureGroup, Watch
from ..models.alert import JOB_DEAD
from ..models.base import as_local
from . import db

_WATCH = Watch._meta.db_table
_DELIVERY = AlertDelivery._meta.db_table
_FAILING = "failing"
_FAILURES_KEPT = 3600
_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


def move_watch(
    topic: str, subject: str, quiet_for: float, seen: int = 0, mark: int = 0, urgent: bool = False
) -> bool:
    """
    Set a subject's mark and keep it quiet for a while, and return whether this call did.

    It does not if the mark is no longer `seen`, or if the subject is still quiet and this is not
    urgent.
    """
    sql = db.dialect()
    moved = db.query(
        f"""INSERT INTO {_WATCH} (topic, subject, mark, gain, moved_at, quiet_until)
            VALUES (%(topic)s, %(subject)s, %(mark)s, %(gain)s, {sql.now}, {sql.after("%(quiet)s")})
            ON CONFLICT (topic, subject) DO UPDATE SET mark = excluded.mark, gain = excluded.gain,
                moved_at = excluded.moved_at, quiet_until = excluded.quiet_until
            WHERE {_WATCH}.mark = %(seen)s AND (%(urgent)s OR {_WATCH}.quiet_until <= {sql.now})
            RETURNING id""",
        {"topic": topic, "subject": subject, "quiet": quiet_for, "urgent": urgent}
        | {"seen": seen, "mark": mark, "gain": mark - seen},
    )
    return bool(moved)


def move_watches(topic: str, marks: Iterable[tuple[str, int, int]], quiet_for: float) -> int:
    """Move many watches urgently, each given as subject, seen and mark. Return how many moved."""
    sql = db.dialect()
    # They are sorted, so that two workers lock them in the same order.
    rows = [{"subject": name, "seen": seen, "mark": mark} for name, seen, mark in sorted(marks)]
    moved = db.query(
        f"""INSERT INTO {_WATCH} (topic, subject, mark, gain, moved_at, quiet_until)
            SELECT %(topic)s, subject, mark, mark - seen, {sql.now}, {sql.after("%(quiet)s")}
            FROM {sql.rows(subject="text", seen="bigint", mark="bigint")} WHERE true
            ON CONFLICT (topic, subject) DO UPDATE SET mark = excluded.mark, gain = excluded.gain,
                moved_at = excluded.moved_at, quiet_until = excluded.quiet_until
            WHERE {_WATCH}.mark = excluded.mark - excluded.gain
            RETURNING id""",
        {"topic": topic, "quiet": quiet_for},
        rows,
    )
    return len(moved)


def count_up(topic: str, subject: str, period: float = 0.0, by: int = 1) -> int:
    """Add to a subject's mark and return the mark. With a period, each period counts anew."""
    sql = db.dialect()
    is_over = f"{_WATCH}.quiet_until <= {sql.now}" if period else "false"
    counted = db.query(
        f"""INSERT INTO {_WATCH} (topic, subject, mark, gain, moved_at, quiet_until)
            VALUES (%(topic)s, %(subject)s, %(by)s, 0, {sql.now}, {sql.after("%(period)s")})
            ON CONFLICT (topic, subject) DO UPDATE SET
                mark = CASE WHEN {is_over} THEN 0 ELSE {_WATCH}.mark END + excluded.mark,
                moved_at = CASE WHEN {_WATCH}.mark = 0 THEN {sql.now} ELSE {_WATCH}.moved_at END,
                quiet_until = CASE WHEN {is_over}
                    THEN excluded.quiet_until ELSE {_WATCH}.quiet_until END
            RETURNING mark""",
        {"topic": topic, "subject": subject, "period": period, "by": by},
    )
    return int(counted[0][0])


def count_failure(step: str) -> tuple[int, float]:
    """Count a maintenance step's failure. Return how many in a row, and for how many seconds."""
    sql = db.dialect()
    # A count that nothing has added to for long was left by a worker that has since stopped.
    is_stale = f"{_WATCH}.quiet_until <= {sql.now}"
    with db.transaction():
        [(count, seconds)] = db.query(
            f"""INSERT INTO {_WATCH} (topic, subject, mark, gain, moved_at, quiet_until)
                VALUES ('{_FAILING}', %(step)s, 1, 0, {sql.now}, {sql.after("%(kept)s")})
                ON CONFLICT (topic, subject) DO UPDATE SET
                    mark = CASE WHEN {is_stale} THEN 1 ELSE {_WATCH}.mark + 1 END,
                    moved_at = CASE WHEN {is_stale} THEN {sql.now} ELSE {_WATCH}.moved_at END,
                    quiet_until = excluded.quiet_until
                RETURNING mark, {sql.age("moved_at")}""",
            {"step": step, "kept": _FAILURES_KEPT},
        )
    return count, seconds


def failed_steps() -> list[tuple[str, int, float]]:
    """Return each step whose last run failed, its failures in a row, and the seconds they span."""
    sql = db.dialect()
    span = f"{sql.epoch('quiet_until')} - {_FAILURES_KEPT} - {sql.epoch('moved_at')}"
    return db.query(
        f"""SELECT subject, mark, {span} FROM {_WATCH}
            WHERE topic = '{_FAILING}' AND quiet_until > {sql.now} ORDER BY subject"""
    )


def forget_failures(step: str) -> None:
    with db.transaction():
        Watch.objects.filter(topic=_FAILING, subject=step).delete()


def forget_spent_watches(topic: str) -> None:
    """Delete a batch of the watches that count nothing and are no longer quiet."""
    spent = Watch.objects.filter(topic=topic, mark=0, quiet_until__lte=Now())
    ids = list(spent.select_for_update(skip_locked=True).values_list("pk", flat=True)[:500])
    Watch.objects.filter(pk__in=ids).delete()


def forget_pruned_groups() -> None:
    """Delete the watches of pruned failure groups, so that one that returns counts as new."""
    group = FailureGroup.objects.filter(
        pk=OuterRef("subject"), first_seen_at__lte=OuterRef("moved_at")
    )
    if (stale := Watch.objects.filter(~Exists(group), topic="group")).exists():
        with db.transaction():
            stale.delete()


def add_alert(body: str, channels: Iterable[str], goes_first: bool) -> None:
    # Deliveries are sent in the order in which they fell due.
    due = {"due_at": as_local(_LONG_AGO)} if goes_first else {}
    AlertDelivery.objects.bulk_create(
        AlertDelivery(channel=channel, body=body, **due) for channel in channels
    )


def add_deaths(deaths: Sequence[tuple[int, int]]) -> None:
    """
    Queue `job_dead` for these job ids and attempts.

    Call it in the transaction that records the deaths, so that no crash can lose one.
    """
    statement = f"INSERT INTO {_DELIVERY} (channel, body) VALUES ('{JOB_DEAD}', %(rows)s)"
    db.query(statement, rows=sorted(deaths))


def split_deaths(batch: AlertDelivery) -> None:
    """Give each death its own delivery, so that one which a receiver refuses delays no other."""
    with db.transaction():
        if remove([batch.pk]):
            AlertDelivery.objects.bulk_create(
                AlertDelivery(channel=JOB_DEAD, body=json.dumps([death]), due_at=batch.due_at)
                for death in json.loads(batch.body)
            )


def due(channels: Sequence[str]) -> QuerySet[AlertDelivery]:
    """Return the due deliveries, oldest first, without those of a busy or hung channel."""
    busy = AlertDelivery.objects.filter(busy_until__gt=Now()).values("channel")
    waiting = AlertDelivery.objects.filter(channel__in=channels, due_at__lte=Now())
    return waiting.exclude(channel__in=busy).order_by("due_at", "pk")


def begin(delivery: AlertDelivery, busy_for: float, again_in: float) -> bool:
    """
    Claim a delivery for one try, and return False if another worker was first.

    The next try is scheduled at once, in case this one never returns.
    """
    sql = db.dialect()
    with db.transaction():
        taken = db.query(
            f"""UPDATE {_DELIVERY} SET tries = tries + 1, busy_until = {sql.after("%(busy)s")},
                    due_at = {sql.after("%(again)s")}
                WHERE id = %(id)s AND tries = %(tries)s RETURNING id""",
            {"id": delivery.pk, "tries": delivery.tries, "busy": busy_for, "again": again_in},
        )
    return bool(taken)


def release(delivery: AlertDelivery, rest: float) -> None:
    """End a try that did not deliver, and leave its channel alone for `rest` seconds."""
    until = db.dialect().after("%(rest)s") if rest else "NULL"
    with db.transaction():
        statement = f"UPDATE {_DELIVERY} SET busy_until = {until} WHERE id = %(id)s"
        db.query(statement, {"id": delivery.pk, "rest": rest})


def remove(ids: Sequence[int]) -> int:
    with db.transaction():
        return AlertDelivery.objects.filter(pk__in=ids).delete()[0]
