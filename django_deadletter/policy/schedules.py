"""The `schedule` option, and when its ticks are. Times are seconds since the epoch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import ClassVar
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from django.conf import settings

from ..core import values
from ..core.conf import checked, option

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_SHORTEST = 0.1
# Each field of a cron expression, and how many values it has.
_FIELDS = {"minute": 60, "hour": 24, "day-of-month": 31, "month": 12, "day-of-week": 7}
_DAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
_DAY = f"({'|'.join(_DAYS)}|[0-7])"
_DAY_RANGE = re.compile(rf"(?<![^,]){_DAY}-{_DAY}(?:/([1-7]))?(?![^,])", re.IGNORECASE)


def _ticks(cron: str, after: datetime) -> CronSim:
    """Return an expression's ticks. cronsim refuses days such as SAT-SUN, so they are listed."""

    def listed(days: re.Match[str]) -> str:
        first, last = (int(d) if d.isdigit() else _DAYS.index(d.upper()) for d in days.group(1, 2))
        end = last + 7 if last < first else last
        return ",".join(str(day % 7) for day in range(first, end + 1, int(days[3] or 1)))

    others, _, week = cron.rpartition(" ")
    return CronSim(f"{others} {_DAY_RANGE.sub(listed, week)}", after)


def _cron(value: object) -> str:
    text = " ".join(values.text(value).split())
    text = _NICKNAMES.get(text.lower(), text)
    if text.startswith("@"):
        raise ValueError(values.unknown("expression", text, _NICKNAMES))
    # With a sixth field for seconds, cronsim would double or drop a tick as the clocks change.
    if len(text.split()) != 5:
        raise ValueError(f'expected five fields, such as "30 2 * * *", got {value!r}')
    for (name, size), field in zip(_FIELDS.items(), text.split(), strict=True):
        if any(int(step) > size for step in re.findall(r"/(\d+)", field)):
            raise ValueError(
                f"{value!r} has a step of more than {size} in its {name}, and cron starts again "
                "after that many. Use an interval instead, such as timedelta(minutes=90)"
            )
    try:
        next(_ticks(text, datetime(2000, 1, 1)))
    except CronSimError as error:
        raise ValueError(f"{value!r} is not a cron expression: {str(error).lower()}") from None
    except StopIteration:
        raise ValueError(f"{value!r} never comes") from None
    return text


def _interval(value: object) -> float:
    if (seconds := values.seconds(value)) < _SHORTEST:
        raise ValueError(f"expected an interval of at least {_SHORTEST} seconds, got {value!r}")
    return seconds


def _zone(value: object) -> str:
    is_named = isinstance(value, ZoneInfo) or value is UTC
    name = values.text(str(value) if is_named else value).strip()
    with suppress(KeyError, OSError, ValueError):
        return ZoneInfo(name).key
    for known in available_timezones():
        if known.lower() == name.lower():
            return known
    raise ValueError(f'expected a name such as "Europe/Paris", got {name!r}')


@dataclass(frozen=True)
class Timetable:
    """When a task runs by itself: on a cron expression, or at an interval."""

    none_is_unset: ClassVar[bool] = True

    cron: str = option("", _cron)
    every: float = option(0.0, _interval)
    timezone: str = option("", _zone)
    catch_up: bool = option(True, values.flag)
    overlap: bool = option(False, values.flag)
    # The moment from which an interval counts. Only an imported schedule has one of its own.
    anchor: float = 0.0

    @property
    def zone(self) -> str:
        return (self.timezone or settings.TIME_ZONE) if self.cron else ""

    def after(self, moment: float) -> float:
        """Return the first tick after a moment."""
        if self.every:
            # Ticks count from a fixed moment, so all workers agree. Milliseconds do not drift.
            step, anchor = round(self.every * 1000), round(self.anchor * 1000)
            return (((round(moment * 1000) - anchor) // step + 1) * step + anchor) / 1000
        ticks = _ticks(self.cron, datetime.fromtimestamp(moment, ZoneInfo(self.zone)))
        # In the hour that autumn repeats, cronsim offers the ticks of its first pass again.
        return next(tick for tick in map(datetime.timestamp, ticks) if tick > moment)

    def upcoming(self, first: float, count: int) -> list[float]:
        """Return this many ticks, of which the first is given."""
        ticks = [first]
        while len(ticks) < count:
            ticks.append(self.after(ticks[-1]))
        return ticks[:count]

    def carry_on(self, next_at: float, since: float) -> float:
        """Return the next tick if, at `since`, this replaces a timetable that had `next_at`."""
        # A tick that is due, and that both timetables have, is not lost between them.
        is_shared = next_at <= since and self.after(next_at - 0.001) == next_at
        return next_at if is_shared else self.after(since)

    def latest(self, due: float, now: float) -> float:
        """Return the last tick up to `now`, given one that is due, without listing all between."""
        back = 1.0
        while now - back > due and self.after(now - back) > now:
            back *= 2
        tick = due if now - back <= due else self.after(now - back)
        while (following := self.after(tick)) <= now:
            tick = following
        return tick


def timetable(value: object) -> Timetable:
    """Check the `schedule` option: a cron expression, an interval or a dictionary."""
    if isinstance(value, str):
        return Timetable(cron=_cron(value))
    if not isinstance(value, dict):
        return Timetable(every=_interval(value))
    made = Timetable(**checked(Timetable, value, "key"))
    if bool(made.cron) == bool(made.every):
        raise ValueError('expected either "cron" or "every"')
    if made.every and made.timezone:
        raise ValueError('an interval has no time zone: use "cron" for a time of day')
    return made
