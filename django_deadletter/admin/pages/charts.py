"""Lay out the SVG charts. Lengths are text, so that no locale gives them a comma."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.utils import timezone
from django.utils.formats import date_format
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ...core.figures import estimate, number, share
from ...monitoring import trends
from ...monitoring.tasks import History, percentile
from ...services.verdicts import Letters
from ...store.activity import SPANS, Activity

# In pixels from the top. Widths are percentages, so a chart stretches and its text does not.
_BASELINE = 120
_TALLEST = 100
_SHORTEST = 2
# With more bars than this, there is no room for a number above each.
_FEW_BARS = 7

# Given the list's filters, the address of the rows that they leave.
Link = Callable[..., str]
Chart = dict[str, Any]


class Bar(NamedTuple):
    """An outlined bar with a solid part, which can be told apart without colour."""

    total: float
    part: float
    # The total as it is written above the bar.
    figure: str
    # All that the bar says, for a tooltip and a screen reader.
    description: str
    url: str = ""
    # Nothing was measured, which must not look like a total of zero.
    is_unknown: bool = False


def deaths(letters: Letters, now: datetime, link: Link) -> list[Chart]:
    hours = trends.periods(letters, trends.hours(now))
    days = trends.periods(letters, trends.days(now))
    return [
        _deaths(_("Dead letters of the last 24 hours"), hours, link, "H:i", label_every=4),
        _deaths(_("Dead letters of the last 7 days"), days, link, "D j", label_every=1),
    ]


def _deaths(
    title: str, periods: list[trends.Period], link: Link, time_format: str, label_every: int
) -> Chart:
    def rows(first: trends.Period, last: trends.Period) -> str:
        return link(state="all", died_at__gte=first.start, died_at__lt=last.end)

    text = _("%(time)s: %(total)s died, %(unclosed)s not yet closed")
    bars, labels = [], []
    for at, period in enumerate(periods):
        start, total = timezone.localtime(period.start), number(period.total)
        time = date_format(start, time_format)
        description = text % {"time": time, "total": total, "unclosed": number(period.unclosed)}
        bars.append(Bar(period.total, period.unclosed, total, description, rows(period, period)))
        labels.append(time if at % label_every == label_every // 2 else "")
    count = sum(period.total for period in periods)
    summary = ngettext("%(count)s dead letter", "%(count)s dead letters", count)
    return _chart(title, bars, labels, _("Open or replaying"), _("Closed")) | {
        "summary": summary % {"count": number(count)},
        "url": rows(periods[0], periods[-1]),
    }


def attempts(title: str, history: History, periods: list[Activity]) -> Chart:
    text = _("%(time)s: %(done)s done, %(failed)s failed")
    bars = []
    for time, period in zip(period_names(history), periods, strict=True):
        counts = {"time": time, "done": number(period.done), "failed": number(period.failed)}
        bars.append(Bar(period.attempts, period.failed, number(period.attempts), text % counts))
    count = sum(period.attempts for period in periods)
    summary = ngettext("%(count)s attempt", "%(count)s attempts", count) % {"count": number(count)}
    return _chart(title, bars, _axis(history), _("Failed"), _("Done")) | {"summary": summary}


def failure_share(history: History, periods: list[Activity]) -> Chart:
    text = _("%(time)s: %(share)s of the attempts failed, and %(dead)s left their job dead")
    bars = []
    for time, period in zip(period_names(history), periods, strict=True):
        whole = period.attempts or 1
        failed, dead = share(period.failed, whole), share(period.dead, whole)
        description = text % {"time": time, "share": failed, "dead": dead}
        bars.append(Bar(period.failed / whole, period.dead / whole, failed, description))
    chart = _chart(_("Failure share"), bars, _axis(history), _("The job died"), _("Other failures"))
    return chart | {"empty": _("No attempt failed")}


def times(title: str, history: History, histograms: list[Any]) -> Chart:
    text = _("%(time)s: p50 %(p50)s, p95 %(p95)s")
    bars = []
    for time, histogram in zip(period_names(history), histograms, strict=True):
        p50, p95 = (percentile(histogram, percent) or 0.0 for percent in (50, 95))
        description = text % {"time": time, "p50": estimate(p50), "p95": estimate(p95)}
        bars.append(Bar(p95, p50, estimate(p95), description))
    chart = _chart(title, bars, _axis(history), "p50", "p95")
    return chart | {"summary": _("Estimated"), "is_neutral": True}


def backlog(history: History, peaks: list[tuple[int, int] | None]) -> Chart:
    text = _("%(time)s: up to %(due)s jobs, %(blocked)s of them blocked")
    bars = []
    for time, peak in zip(period_names(history), peaks, strict=True):
        due, blocked = peak or (0, 0)
        description = text % {"time": time, "due": number(due), "blocked": number(blocked)}
        bars.append(Bar(due, blocked, number(due), description, is_unknown=peak is None))
    chart = _chart(_("Backlog"), bars, _axis(history), _("Blocked"), _("Queued"))
    summary = _("Sampled. “?” is a time when no worker ran") if None in peaks else _("Sampled")
    return chart | {"summary": summary, "empty": _("No sample found one"), "is_neutral": True}


def period_names(history: History) -> list[str]:
    """Return the start of each period, with its day where the time alone could be of two."""
    time_format = "H:i" if history.span == SPANS["hour"] else "D j H:i"
    return [date_format(start, time_format) for start in _local_starts(history)]


def _local_starts(history: History) -> list[datetime]:
    return [timezone.localtime(datetime.fromtimestamp(start, UTC)) for start in history.starts]


def _axis(history: History) -> list[str]:
    starts = _local_starts(history)
    if history.span == SPANS["week"]:
        # A day's name goes under the period that holds its noon.
        return [date_format(start, "D j") if 6 < start.hour <= 12 else "" for start in starts]
    every = len(starts) // 6
    return [
        date_format(start, "H:i") if at % every == every // 2 else ""
        for at, start in enumerate(starts)
    ]


def trend_line(counts: Sequence[int]) -> str:
    """Return the points of a line in a box of 96 by 24."""
    peak = max(*counts, 1)
    return " ".join(f"{2 + 4 * at},{22 - 20 * count / peak:.1f}" for at, count in enumerate(counts))


def _chart(title: str, bars: list[Bar], labels: list[str], part: str, rest: str) -> Chart:
    """Lay out bars, each with its label or "". `part` and `rest` are the words of the legend."""
    peak = max(reversed(bars), key=lambda bar: bar.total)
    step = 100 / len(bars)

    def height(amount: float) -> int:
        return max(_SHORTEST, round(_TALLEST * amount / peak.total)) if amount else 0

    def anchor(at: int) -> str:
        # A figure that is wider than its bar must not leave the chart.
        if len(bars) <= _FEW_BARS or len(bars[at].figure) <= 4 or 2 <= at < len(bars) - 2:
            return "middle"
        return "start" if at < 2 else "end"

    laid_out = [
        {
            **bar._asdict(),
            # A day's name goes above its number, because side by side they run together on a phone.
            "label_lines": label.split(),
            "shows_figure": len(bars) <= _FEW_BARS or bar is peak,
            "anchor": anchor(at),
            "x": f"{step * (at + 0.12):.2f}%",
            "middle": f"{step * (at + 0.5):.2f}%",
            "top": _BASELINE - height(bar.total),
            "height": height(bar.total),
            "part_top": _BASELINE - height(bar.part),
            "part_height": height(bar.part),
        }
        for at, (bar, label) in enumerate(zip(bars, labels, strict=True))
    ]
    return {
        "title": title,
        "bars": laid_out,
        "width": f"{step * 0.76:.2f}%",
        "is_empty": not peak.total,
        "part": part,
        "rest": rest,
    }
