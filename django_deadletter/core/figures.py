"""Numbers and durations, rounded and formatted for people."""

from datetime import datetime, timedelta

from django.template.defaultfilters import floatformat
from django.utils.translation import gettext, ngettext_lazy

_UNITS = [
    (86400, ngettext_lazy("%(count)d day", "%(count)d days", "count")),
    (3600, ngettext_lazy("%(count)d hour", "%(count)d hours", "count")),
    (60, ngettext_lazy("%(count)d minute", "%(count)d minutes", "count")),
]
_SECONDS = ngettext_lazy("%(count)d second", "%(count)d seconds", "count")


def number(value: float) -> str:
    return floatformat(value, "-1g" if value < 10 else "0g")


def duration(span: timedelta) -> str:
    seconds = max(0, int(span.total_seconds()))
    # A unit is used from two upwards, because "1 day" could hide 23 hours.
    size, text = next((unit for unit in _UNITS if seconds >= 2 * unit[0]), (1, _SECONDS))
    return text % {"count": seconds // size}


def interval(seconds: float) -> str:
    """Return a period exactly, in the largest unit that divides it."""
    if seconds % 1:
        return gettext("%(count)s seconds") % {"count": f"{seconds:g}"}
    size, text = next((unit for unit in _UNITS if seconds % unit[0] == 0), (1, _SECONDS))
    return text % {"count": int(seconds // size)}


def age(moment: datetime, now: datetime) -> str:
    # Subtract timestamps, because `moment` is naive where USE_TZ is off.
    return duration(timedelta(seconds=now.timestamp() - moment.timestamp()))
