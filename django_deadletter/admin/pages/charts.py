"""Lay out the SVG charts. Lengths are text, so that no locale gives them a comma."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from django.utils import timezone
from django.utils.formats import date_format
from django.utils.translation import gettext as _

from ...monitoring import trends
from ...services.verdicts import Letters

# In pixels from the top. Widths are percentages, so a chart stretches and its text does not.
_BASELINE = 120
_TALLEST = 100
_SHORTEST = 2

# Given the list's filters, the address of the rows that they leave.
Link = Callable[..., str]


def deaths(letters: Letters, now: datetime, link: Link) -> list[dict[str, Any]]:
    hours = trends.periods(letters, trends.hours(now))
    days = trends.periods(letters, trends.days(now))
    return [
        {
            "title": _("Dead letters of the last 24 hours"),
            **_chart(hours, link, "H:i", label_every=4),
        },
        {"title": _("Dead letters of the last 7 days"), **_chart(days, link, "D j", label_every=1)},
    ]


def trend_line(counts: Sequence[int]) -> str:
    """Return the points of a line in a box of 96 by 24."""
    peak = max(*counts, 1)
    return " ".join(f"{2 + 4 * at},{22 - 20 * count / peak:.1f}" for at, count in enumerate(counts))


def _chart(
    periods: list[trends.Period], link: Link, time_format: str, label_every: int
) -> dict[str, Any]:
    peak = max(reversed(periods), key=lambda period: period.total)
    step = 100 / len(periods)

    def height(count: int) -> int:
        return count and max(_SHORTEST, round(_TALLEST * count / peak.total))

    def rows(first: trends.Period, last: trends.Period) -> str:
        return link(state="all", died_at__gte=first.start, died_at__lt=last.end)

    bars = [
        {
            "period": period,
            "url": rows(period, period),
            "label": date_format(timezone.localtime(period.start), time_format),
            # A day's name goes above its number, because side by side they run together on a phone.
            "label_lines": date_format(timezone.localtime(period.start), time_format).split(),
            "shows_label": (at - label_every // 2) % label_every == 0,
            # Narrow bars have no room for a number each.
            "shows_count": label_every == 1 or period is peak,
            "x": f"{step * (at + 0.12):.2f}%",
            "middle": f"{step * (at + 0.5):.2f}%",
            "top": _BASELINE - height(period.total),
            "height": height(period.total),
            "unclosed_top": _BASELINE - height(period.unclosed),
            "unclosed_height": height(period.unclosed),
        }
        for at, period in enumerate(periods)
    ]
    return {
        "bars": bars,
        "width": f"{step * 0.76:.2f}%",
        "total": sum(period.total for period in periods),
        "url": rows(periods[0], periods[-1]),
    }
