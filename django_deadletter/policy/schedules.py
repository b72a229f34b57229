"""The `schedule` option, and when its ticks are. Times are seconds since the epoch."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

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


def _cron(value: object) -> str:
    text = " ".join(values.text(value).split())
    text = _NICKNAMES.get(text.lower(), text)
    if text.startswith("@"):
        raise ValueError(values.unknown("expression", text, _NICKNAMES))
    # With a sixth field for seconds, cronsim would double or drop a tick as the clocks change.
    if len(text.split()) != 5:
        raise ValueError(f'expected five fields, such as "30 2 * * *", got {value!r}')
    try:
        next(CronSim(text, datetime(2000, 1, 1)))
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
    name = values.text(value.key if isinstance(value, ZoneInfo) else value)
    try:
        return ZoneInfo(name).key
    except (KeyError, OSError, ValueError):
        raise ValueError(f'expected a name such as "Europe/Paris", got {name!r}') from None


@dataclass(frozen=True)
class Timetable:
    """When a task runs by itself: on a cron expression, or at an interval."""

    cron: str = option("", _cron)
    every: float = option(0.0, _interval)
    timezone: str = option("", _zone)
    catch_up: bool = option(True, values.flag)
    overlap: bool = option(False, values.flag)

    @property
    def zone(self) -> str:
        return (self.timezone or settings.TIME_ZONE) if self.cron else ""

    def after(self, moment: float) -> float:
        """Return the first tick after a moment."""
        if self.every:
            # Ticks count from the epoch, so all workers agree. Whole milliseconds do not drift.
            step = round(self.every * 1000)
            return (round(moment * 1000) // step + 1) * step / 1000
        ticks = CronSim(self.cron, datetime.fromtimestamp(moment, ZoneInfo(self.zone)))
        # In the hour that autumn repeats, cronsim offers the ticks of its first pass again.
        return next(tick for tick in map(datetime.timestamp, ticks) if tick > moment)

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
