"""Numbers and durations, rounded and formatted for people."""

import math
from datetime import datetime, timedelta

from django.template.defaultfilters import floatformat
from django.utils.translation import gettext, gettext_lazy, ngettext_lazy

_UNITS = [
    (86400, ngettext_lazy("%(count)d day", "%(count)d days", "count")),
    (3600, ngettext_lazy("%(count)d hour", "%(count)d hours", "count")),
    (60, ngettext_lazy("%(count)d minute", "%(count)d minutes", "count")),
]
_SECONDS = ngettext_lazy("%(count)d second", "%(count)d seconds", "count")
_RATES = [
    (1, gettext_lazy("%(count)s a second")),
    (60, gettext_lazy("%(count)s a minute")),
    (3600, gettext_lazy("%(count)s an hour")),
    (86400, gettext_lazy("%(count)s a day")),
]
# The least seconds for which a unit is used, its size and its text.
_BRIEF_UNITS = [
    (7200, 3600, gettext_lazy("%(count)s h")),
    (120, 60, gettext_lazy("%(count)s min")),
    (1, 1, gettext_lazy("%(count)s s")),
    (0, 0.001, gettext_lazy("%(count)s ms")),
]


def number(value: float) -> str:
    return floatformat(value, "-1g" if value < 10 else "0g")


def duration(span: timedelta) -> str:
    seconds = max(0, int(span.total_seconds()))
    # A unit is used from two upwards, because "1 day" could hide 23 hours.
    size, text = next((unit for unit in _UNITS if seconds >= 2 * unit[0]), (1, _SECONDS))
    return text % {"count": seconds // size}


def interval(seconds: float) -> str:
    """Return a period exactly, in the largest unit that divides it."""
    if seconds == math.inf:
        return gettext("for ever")
    if seconds % 1:
        return gettext("%(count)s seconds") % {"count": f"{seconds:g}"}
    size, text = next((unit for unit in _UNITS if seconds % unit[0] == 0), (1, _SECONDS))
    return text % {"count": int(seconds // size)}


def share(part: int, whole: int) -> str:
    """Return a percentage, in which only none is 0% and only all is 100%."""
    if not whole:
        return "\N{EN DASH}"
    percent = 100 * part / whole
    if 0 < percent < 0.1:
        return "< " + share(1, 1000)
    shown = number(min(percent, 99) if part < whole else percent)
    return gettext("%(share)s%%") % {"share": shown}


def rate(count: int, seconds: float) -> str:
    """Return how often something happened, in the shortest unit of time that gives 1 or more."""
    size, text = next((unit for unit in _RATES if count * unit[0] >= seconds), _RATES[-1])
    return text % {"count": number(count * size / seconds)}


def estimate(seconds: float) -> str:
    """Return an estimated duration briefly, to two digits."""
    if seconds < 0.001:
        return "<\N{NO-BREAK SPACE}" + _BRIEF_UNITS[-1][2] % {"count": 1}
    _, size, text = next(unit for unit in _BRIEF_UNITS if seconds >= unit[0])
    return "≈\N{NO-BREAK SPACE}" + text % {"count": number(float(f"{seconds / size:.2g}"))}


def age(moment: datetime, now: datetime) -> str:
    # Subtract timestamps, because `moment` is naive where USE_TZ is off.
    return duration(timedelta(seconds=now.timestamp() - moment.timestamp()))
