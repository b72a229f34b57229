"""Failure groups as people see them: their size, their trend, and advice on what to do."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Max, Q, QuerySet
from django.db.models.functions import Coalesce
from django.utils.translation import gettext_lazy as _

from ..errors import Category
from ..models import DeadLetter, FailureGroup
from ..store.dead_letters import letter_effects
from ..store.sets import id_set
from . import trends

ADVICE = {
    Category.TRANSIENT: _("Replay when the provider is back."),
    Category.THROTTLED: _("Replay when the provider's rate limit has room again."),
    Category.TIMEOUT: _("Find what was slow, or raise the time-out. Then replay."),
    Category.WORKER_LOST: _("Its process died. Look for a crash or a lack of memory, then replay."),
    Category.NOT_FOUND: _("Something that it needs is gone. Restore that and replay, or dismiss."),
    Category.INVALID_INPUT: _("Fix the data first. Unchanged, it will fail again."),
    Category.UNAUTHORIZED: _("Rotate the key, or restore its access. Then replay."),
    Category.UNKNOWN_TASK: _("Deploy the code or the encryption key that it needs. Then replay."),
    Category.OUTCOME_UNKNOWN: _("Its replay may have done its work. Check before you replay it."),
    Category.EFFECT_IN_DOUBT: _("Ask the provider whether it happened, settle that, then replay."),
    Category.EFFECT_CHANGED: _(
        "If the effect was renamed, give it its old name as an alias. Or say whether "
        "it is the same one. Then replay."
    ),
    Category.KEY_CONFLICT: _(
        "Its key was used with other arguments. If it is new work, enqueue it with "
        "another key and dismiss this one. If not, dismiss it, edit it to match, or add "
        "the argument to idempotency_ignores."
    ),
    Category.WAIT_EXPIRED: _(
        "What it waited for did not come in time. A replay waits again, or goes on if it has come."
    ),
    Category.UNEXPECTED: _("Probably a bug. Read the traceback and deploy a fix, then replay."),
}
SETTLED = _("Nothing has to be settled by hand. It is ready to be replayed.")
_OPEN = Q(state=DeadLetter.State.OPEN)
# A label ends with the start of the fingerprint, because a task can fail alike in many places.
_SHORT = 7
LABEL_END = re.compile(rf"(?:^|\()([0-9a-f]{{{_SHORT}}})\)?$")


@dataclass(frozen=True)
class Group:
    fingerprint: str
    open: int
    replaying: int
    total: int
    last_seen_at: datetime
    # How many open dead letters have to be settled before they can be replayed.
    in_doubt: int
    # The newest dead letter, an open one if there is any. It supplies the reason and the owner.
    example: DeadLetter
    # This row outlives the dead letters, so it knows how the group began.
    record: FailureGroup
    # Deaths in each of the last 24 hours.
    trend: list[int]

    @property
    def is_cleared(self) -> bool:
        return not (self.open or self.replaying)

    @property
    def is_regression(self) -> bool:
        return self.record.regressed_at is not None and not self.is_cleared

    @property
    def error(self) -> str:
        return self.example.error_type.rpartition(".")[2]

    @property
    def short_fingerprint(self) -> str:
        return self.fingerprint[:_SHORT]

    @property
    def advice(self) -> str:
        category = Category(self.example.category)
        if category == Category.EFFECT_IN_DOUBT and self.open and not self.in_doubt:
            return str(SETTLED)
        return str(ADVICE[category])


def label(task: str, error_type: str, fingerprint: str) -> str:
    """Return a short name that tells a group from every other."""
    names = ": ".join(name.rpartition(".")[2] for name in (task, error_type))
    return f"{names} ({fingerprint[:_SHORT]})"


def ranked(letters: QuerySet[DeadLetter], cleared: bool = False) -> QuerySet[Any, Any]:
    """Return a row for each group, with the most open first. Slice it and pass it to `describe`."""
    rows = letters.values("fingerprint").annotate(
        open=Count("pk", _OPEN),
        replaying=Count("pk", Q(state=DeadLetter.State.REPLAYING)),
        total=Count("*"),
        last_seen_at=Max("died_at"),
        newest=Coalesce(Max("pk", filter=_OPEN), Max("pk")),
    )
    if not cleared:
        rows = rows.filter(Q(open__gt=0) | Q(replaying__gt=0))
    return rows.order_by("-open", "-replaying", "-last_seen_at", "fingerprint")


def describe(letters: QuerySet[DeadLetter], rows: Sequence[Any], now: datetime) -> list[Group]:
    """Turn rows from `ranked` into groups."""
    examples = DeadLetter.objects.filter(pk__in=id_set(row["newest"] for row in rows))
    example_of = {letter.pk: letter for letter in examples}
    fingerprints = [row["fingerprint"] for row in rows]
    records = {record.pk: record for record in FailureGroup.objects.filter(pk__in=fingerprints)}
    letters = letters.filter(fingerprint__in=fingerprints)
    hourly = trends.by_group(letters, trends.hours(now))
    unsettled = letter_effects.needing_a_person(
        letters.filter(_OPEN, category=Category.EFFECT_IN_DOUBT)
    )
    in_doubt = dict(unsettled.values_list("fingerprint").annotate(Count("pk")))
    return [
        Group(
            **{name: value for name, value in row.items() if name != "newest"},
            in_doubt=in_doubt.get(row["fingerprint"], 0),
            example=example_of[row["newest"]],
            record=records[row["fingerprint"]],
            trend=hourly[row["fingerprint"]],
        )
        for row in rows
    ]


def commonest(letters: QuerySet[DeadLetter], column: str, limit: int) -> list[tuple[str, int]]:
    counted = letters.values_list(column).annotate(count=Count("*"))
    return list(counted.order_by("-count", column)[:limit])
