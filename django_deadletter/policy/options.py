"""A task's policy: the options, their defaults, and which source of them wins."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import msgspec
from django.core.exceptions import ImproperlyConfigured

from ..core import values
from ..core.conf import checked, config, option
from ..core.records import Limits
from ..errors import Category
from . import celery_options
from .schedules import Timetable, timetable

# How a key or a tag is made from a job's arguments: by a format string or by a function.
Rule = str | Callable[..., Any]

# The marks for options that refer to a task's arguments. `@task` checks that those exist.
KEY = "a format string or a function, which makes a key"
TEMPLATES = "a list of format strings and functions"
ARGUMENT_NAMES = "a list of parameter names"

_LONGEST_BACKOFF = 30 * 60.0
_DEFAULT_WINDOW = 3600.0
# So many attempts mean "until the window ends".
ENDLESS_ATTEMPTS = 1000

# A time-out or a crash costs a process, and rarely heals by repetition. `throttled` is absent
# because only the window bounds it.
_DEFAULT_ATTEMPTS = {"transient": 5, "timeout": 3, "worker_lost": 3}
_NEVER_COUNTED = (
    Category.UNKNOWN_TASK,
    Category.EFFECT_IN_DOUBT,
    Category.EFFECT_CHANGED,
    Category.KEY_CONFLICT,
    Category.OUTCOME_UNKNOWN,
    Category.WAIT_EXPIRED,
)


def _attempts(value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(_DEFAULT_ATTEMPTS, values.count(value))
    allowed = [category for category in Category.values if category not in _NEVER_COUNTED]
    for category in value:
        if category not in allowed:
            raise ValueError(values.unknown("category", category, allowed))
    return _DEFAULT_ATTEMPTS | {str(name): values.count(limit) for name, limit in value.items()}


def _backoff(value: object) -> Callable[[int], Any]:
    if isinstance(value, str) or callable(value):
        return values.function(value)
    if isinstance(value, list | tuple) and value:
        delays = [values.seconds(delay) for delay in value]
        return lambda attempt: delays[min(attempt, len(delays)) - 1]
    first = values.seconds(value)
    return lambda attempt: min(first * 4 ** min(attempt - 1, 32), max(first, _LONGEST_BACKOFF))


def _exception_types(value: object) -> tuple[type[BaseException], ...]:
    items = value if isinstance(value, list | tuple) else [value]
    types: list[Any] = [values.function(item) if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, type) and issubclass(item, BaseException) for item in types):
        raise ValueError(f"expected exception classes, got {value!r}")
    return tuple(types)


def _key(value: object) -> object:
    return value if callable(value) else values.text(value)


def _tags(value: object) -> tuple[object, ...]:
    return tuple(map(_key, value if isinstance(value, list | tuple) else [value]))


def _task_names(value: object) -> tuple[str, ...]:
    for name in (names := values.texts(value)):
        if "." not in name or name.split() != [name]:
            raise ValueError(f"expected a task's full dotted name, got {name!r}")
    return names


def _jobs_per_second(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"expected jobs a second, above zero, got {value!r}")
    return float(value)


def _retention(value: object) -> float:
    # None is for ever, as it is in the RETENTION setting.
    return math.inf if value is None else values.positive_seconds(value)


@dataclass(frozen=True)
class Policy:
    """
    The options of one task.

    To add an option, declare it here as `option(default, check)`, with one of the marks above if
    it refers to arguments, and read it as `definition.policy.<name>`. `@task`, the POLICY and
    OVERRIDES settings and the system checks then accept and check it. The tests also need a row
    in the table of options in the reference docs, and the line `option <name>` in
    tests/public.txt. A KEY is stored with its job, so it also needs a column, which
    `client.new_jobs.add_keys` fills.
    """

    max_attempts: dict[str, int] = option(_DEFAULT_ATTEMPTS, _attempts)
    # 15 s, then 1, 4 and 16 minutes, so five attempts span twenty minutes.
    backoff: Callable[[int], Any] = option(_backoff(15), _backoff)
    jitter: float = option(10.0, values.seconds)
    timeout: float = option(300.0, values.positive_seconds)
    # None is an hour, or as long as the attempts and their backoff take.
    retry_window: float | None = option(None, values.optional(values.seconds))
    retry_on: tuple[type[BaseException], ...] = option((), _exception_types)
    classify: Callable[[BaseException], Any] | None = option(None, values.optional(values.function))
    # This is off by default, because an outage looks the same each time.
    max_same_error: int | None = option(None, values.optional(values.count))
    best_effort: bool = option(False, values.flag)

    secret_args: tuple[str, ...] = option((), values.texts, ARGUMENT_NAMES)
    idempotency_key: Rule | None = option(None, values.optional(_key), KEY)
    # Arguments that may differ between jobs with one idempotency key.
    idempotency_ignores: tuple[str, ...] = option((), values.texts, ARGUMENT_NAMES)
    # None is "not declared", which is different from a declared empty list.
    side_effects: tuple[str, ...] | None = option(None, values.optional(values.texts))
    atomic: bool = option(False, values.flag)
    precheck: Callable[..., Any] | None = option(None, values.optional(values.function))

    version: int = option(1, values.count)
    upgrade: Callable[[dict[str, Any], int], Any] | None = option(
        None, values.optional(values.function)
    )
    aliases: tuple[str, ...] = option((), _task_names)
    decode: Callable[[bytes], Any] = option(json.loads, values.function)

    # A failed attempt's log is always kept. This keeps that of a success or a skip too.
    keep_log: bool = option(False, values.flag)
    # The seconds for which its ended jobs are kept. None is "not declared", and infinity for ever.
    retention: float | None = option(None, _retention)
    owner: str = option("", lambda value: "" if value is None else values.text(value))
    tags: tuple[Rule, ...] = option((), _tags, TEMPLATES)
    # None is every argument but the secrets and those that a key is made from.
    editable: tuple[str, ...] | None = option(None, values.optional(values.texts), ARGUMENT_NAMES)
    needs_approval: bool = option(False, values.flag)
    replay_rate: float = option(50.0, _jobs_per_second)

    unique_key: Rule | None = option(None, values.optional(_key), KEY)
    # The seconds for which the requests with one `unique_key` have to be quiet.
    debounce: float | None = option(None, values.optional(values.positive_seconds))
    ordering_key: Rule | None = option(None, values.optional(_key), KEY)
    concurrency_key: Rule | None = option(None, values.optional(_key), KEY)
    concurrency_limit: int | None = option(None, values.optional(values.count))
    rate_limit: tuple[int, float] | None = option(None, values.optional(values.rate))
    breaker: int | None = option(None, values.optional(values.count))
    uses: tuple[str, ...] = option((), values.texts)
    fair_key: Rule | None = option(None, values.optional(_key), KEY)
    schedule: Timetable | None = option(None, values.optional(timetable))

    @property
    def window(self) -> float:
        """The seconds for which a job may be retried, apart from what its backoff is owed."""
        return _DEFAULT_WINDOW if self.retry_window is None else self.retry_window

    @property
    def window_fits_attempts(self) -> bool:
        """Whether the window grows to have room for every attempt."""
        return self.retry_window is None and max(self.max_attempts.values()) < ENDLESS_ATTEMPTS

    @property
    def has_own_limit(self) -> bool:
        """Whether the task, or each of its concurrency keys, has a limit or a breaker."""
        return bool(
            self.concurrency_key or self.concurrency_limit or self.rate_limit or self.breaker
        )

    @property
    def is_limited(self) -> bool:
        """Whether its jobs have to be stored with their `limits`."""
        return bool(self.has_own_limit or self.uses)

    @cached_property
    def limits(self) -> str:
        """The limits as the JSON that the gate stores, or "" if there are none."""
        rate, period = self.rate_limit or (None, 0.0)
        # A concurrency key that nothing else uses can only be meant as "one at a time".
        lone_key = self.concurrency_key and not (rate or self.breaker)
        concurrency = self.concurrency_limit or (1 if lone_key else None)
        services = tuple(sorted(set(self.uses)))
        limits = Limits(concurrency, rate, period, self.breaker, services, self.retry_window)
        return "" if limits == Limits() else msgspec.json.encode(limits).decode()


def options_marked(mark: str) -> tuple[str, ...]:
    return tuple(field.name for field in fields(Policy) if field.metadata["mark"] == mark)


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    celery_options.refuse(values.mapping(options))
    return checked(Policy, options, "option")


def for_one_run(policy: Policy, overrides: str) -> Policy:
    """Return the policy with the time-out or attempts that a person set for one job's replay."""
    return replace(policy, **check_options(json.loads(overrides))) if overrides else policy


def _from_settings(where: str, options: dict[str, Any]) -> dict[str, Any]:
    try:
        return check_options(options)
    except ValueError as error:
        raise ImproperlyConfigured(f"DEADLETTER{where}: {error}") from error


def build_policy(name: str, declared: Mapping[str, Any]) -> Policy:
    """Return a task's policy. OVERRIDES beats what the decorator declared, which beats POLICY."""
    project = _from_settings('["POLICY"]', config().POLICY)
    override = _from_settings(f'["OVERRIDES"]["{name}"]', config().OVERRIDES.get(name, {}))
    options = {**project, **declared, **override}
    first, fallback = options.get("classify"), project.get("classify")
    if first and fallback and first is not fallback:
        # A task's classifier adds to the project's, which knows the errors that all tasks share.
        options["classify"] = lambda error: first(error) or fallback(error)
    return Policy(**options)
