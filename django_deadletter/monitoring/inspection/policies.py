"""A task's effective policy in words, with where each value was set."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from ...core.conf import config
from ...core.figures import interval
from ...policy import options
from ...policy.definitions import OPTIONS_ATTRIBUTE, Definition
from ...policy.schedules import Timetable

# These decide what a failure leads to, so they matter at their defaults too.
_ALWAYS_SHOWN = ("max_attempts", "backoff", "timeout", "retry_window")
_DELAYS_SHOWN = 6


class Option(NamedTuple):
    name: str
    value: str
    origin: str
    is_notable: bool


def describe(definition: Definition) -> Iterator[Option]:
    # In the order in which `build_policy` lets them win.
    sources = {
        "OVERRIDES": config().OVERRIDES.get(definition.name, {}),
        "@task": getattr(definition.function, OPTIONS_ATTRIBUTE, {}),
        "POLICY": config().POLICY,
    }
    for name in (field.name for field in fields(options.Policy)):
        origin = next((source for source, given in sources.items() if name in given), "")
        is_notable = bool(origin) or name in _ALWAYS_SHOWN
        yield Option(name, _value(name, definition.policy), origin or _("default"), is_notable)


def _value(name: str, policy: options.Policy) -> str:
    value = getattr(policy, name)
    if name == "retry_window" and value is None:
        return _("%(time)s, or as long as the attempts take") % {"time": interval(policy.window)}
    if value is None:
        return _("not declared") if name == "side_effects" else _("not set")
    if name == "rate_limit":
        return _("%(count)s in %(period)s") % {"count": value[0], "period": interval(value[1])}
    if name == "replay_rate":
        return _("%(count)s a second") % {"count": f"{value:g}"}
    # A project's own function is only named, because a page must not run it.
    is_made_from_options = getattr(value, "__module__", "") == options.__name__
    if name == "backoff" and is_made_from_options:
        delays = [interval(value(attempt + 1)) for attempt in range(_DELAYS_SHOWN)]
        while len(delays) > 1 and delays[-1] == delays[-2]:
            delays.pop()
        return f"{', '.join(delays)}, \N{HORIZONTAL ELLIPSIS}"
    if name == "classify" and is_made_from_options:
        return _("the task's own function, and then the one in POLICY")
    return _words(value) or _("none")


def _words(value: Any) -> str:
    if isinstance(value, bool):
        return _("yes") if value else _("no")
    if isinstance(value, float):
        return interval(value) if value else "0"
    if isinstance(value, Timetable):
        every = _("every %(interval)s") % {"interval": interval(value.every)}
        when = f"{value.cron} ({value.zone})" if value.cron else every
        return f"{when}, {_words({'catch_up': value.catch_up, 'overlap': value.overlap})}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_words(item)}" for key, item in value.items())
    if isinstance(value, tuple):
        return ", ".join(map(_words, value))
    if callable(value):
        # Never its `repr`, in which a partial shows its arguments.
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{getattr(named, '__module__', '')}.{named.__qualname__}"
    return str(value)
