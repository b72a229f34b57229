"""The DEADLETTER setting, checked and with its defaults."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, TypeVar

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed

from . import values

T = TypeVar("T")

KIB = 1024
MIB = 1024 * KIB
_NEVER_NONE = "never None"


def option(default: T, check: Callable[[Any], Any], mark: str = "") -> T:
    """
    Declare a dataclass field that a project may set.

    `check` takes the given value and returns the one to use, or raises `ValueError`. `mark` lets
    code find a group of fields without a list of their names.
    """
    return field(default_factory=lambda: default, metadata={"check": check, "mark": mark})


def checked(schema: Any, given: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the checked values of `given`, whose keys must be `option` fields of `schema`."""
    options = {item.name: item.metadata for item in fields(schema) if item.metadata}
    none_is_unset = getattr(schema, "none_is_unset", False)
    result = {}
    for name, value in values.mapping(given).items():
        if name not in options:
            raise ValueError(values.unknown(kind, name, options))
        if value is None and none_is_unset and options[name]["mark"] != _NEVER_NONE:
            continue
        try:
            result[name] = options[name]["check"](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return result


def _patterns(value: object) -> tuple[re.Pattern[str], ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a list of regular expressions, got {value!r}")
    result = []
    for item in value:
        source = values.text(item.pattern if isinstance(item, re.Pattern) else item)
        try:
            result.append(re.compile(item))
        except re.error as error:
            raise ValueError(f"{source!r} is not a regular expression: {error}") from error
        if result[-1].match(""):
            raise ValueError(f"{source!r} matches empty text")
    return tuple(result)


_DAY = 24 * 3600.0
_PERIOD = values.optional(values.positive_seconds)


@dataclass(frozen=True)
class Retention:
    """The seconds for which each kind of row is kept. None is for ever."""

    jobs: float | None = option(7 * _DAY, _PERIOD)
    dead_letters: float | None = option(90 * _DAY, _PERIOD)
    # These are kept for ever, because somebody still has to decide about them.
    open_dead_letters: float | None = option(None, _PERIOD)
    # This covers effects too. While a key is kept, a job with that key does not run again.
    keys: float | None = option(90 * _DAY, _PERIOD)
    audit_entries: float | None = option(730 * _DAY, _PERIOD)


@dataclass(frozen=True)
class Service:
    """An outside system. All the tasks that `use` it share these limits."""

    rate_limit: tuple[int, float] | None = option(None, values.optional(values.rate))
    concurrency_limit: int | None = option(None, values.optional(values.count))
    breaker: int | None = option(None, values.optional(values.count))


def _services(value: object) -> dict[str, Service]:
    services = {}
    for name, options in values.mapping(value).items():
        if not re.fullmatch(r"[\w.:/-]{1,100}", values.text(name)):
            raise ValueError(f"expected a name of letters, digits and . : / - _, got {name!r}")
        try:
            services[name] = Service(**checked(Service, options, "option"))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return services


@dataclass(frozen=True)
class Config:
    """
    The keys of the DEADLETTER setting.

    A new key also needs a row in the reference docs, and a line in tests/public.txt.
    """

    # So that a setting can be `os.environ.get(...)`.
    none_is_unset: ClassVar[bool] = True

    # The lease outlasts a database failover, and a killed job is still back within a minute.
    LEASE: float = option(30.0, values.positive_seconds)
    POLL_INTERVAL: float = option(1.0, values.positive_seconds)
    POLICY: dict[str, Any] = option({}, values.mapping)
    OVERRIDES: dict[str, dict[str, Any]] = option({}, values.mapping)
    SERVICES: dict[str, Service] = option({}, _services)
    # How long an outage holds retries back. They then go on, and die as usual.
    OUTAGE_LIMIT: float = option(_DAY, values.seconds)
    MIDDLEWARE: tuple[str, ...] = option((), values.texts)
    # Modules with tasks, besides each app's `tasks`. They are searched for old names.
    TASK_MODULES: tuple[str, ...] = option((), values.texts)
    ENCRYPTION_KEYS: tuple[str, ...] = option((), values.secret_texts)
    ENVIRONMENT: str = option("", values.text)
    CODE_VERSION: str = option("", values.text)
    MAX_PAYLOAD_BYTES: int = option(16 * MIB, values.count)
    MAX_PAYLOAD_DEPTH: int = option(100, values.count)
    MAX_ERROR_BYTES: int = option(64 * KIB, values.count)
    SECRET_NAMES: tuple[str, ...] = option((), values.texts)
    SECRET_PATTERNS: tuple[re.Pattern[str], ...] = option((), _patterns)
    CHILD_MAX_JOBS: int = option(100_000, values.count)
    CHILD_MAX_GROWTH_MIB: int = option(512, values.count)
    # A cap on each child's memory, so that a job fails before its whole container is killed.
    CHILD_MAX_MEMORY_MIB: int | None = option(None, values.optional(values.count))
    # Without a token, the metrics are served only if the project opens them to everyone.
    METRICS_PUBLIC: bool = option(False, values.flag)
    METRICS_TOKEN: str = option("", values.token)
    # The path of a function that narrows people's permissions to some tasks or tags.
    ACCESS: str = option("", values.text)
    # The tasks whose schedules people may add and change in the admin.
    SCHEDULABLE_TASKS: tuple[str, ...] = option(
        (), lambda given: tuple(name.strip() for name in values.texts(given))
    )
    # The delay gives people time to notice a mistake before thousands of jobs run.
    BULK_REPLAY_DELAY: float = option(60.0, values.seconds)
    # Ten jobs are enough to tell an outage from bad luck, and few enough to do little harm.
    REPLAY_CANARY: int = option(10, values.count)
    # This is three of the first ten jobs. A few bad rows should not stop thousands of good ones.
    REPLAY_HALT_SHARE: float = option(0.25, values.share)
    # The default is longer than a deploy, during which nothing runs.
    STALL_AFTER: float = option(300.0, values.positive_seconds)
    # None is refused, because whoever means "for ever" by it would lose rows to the defaults.
    RETENTION: Retention = option(
        Retention(), lambda given: Retention(**checked(Retention, given, "period")), _NEVER_NONE
    )
    ALERT_BASE_URL: str = option("", lambda value: values.web_address(value).rstrip("/"))
    # Django's error pages and mails hide a setting that has SECRET in its name.
    ALERT_WEBHOOK_SECRET_URL: str = option("", values.web_address)
    ALERT_EMAIL: bool = option(True, values.flag)
    ALERT_DIGEST_INTERVAL: float = option(3600.0, values.positive_seconds)
    # The default is longer than a weekend.
    ALERT_OPEN_AGE: float = option(3 * 24 * 3600.0, values.positive_seconds)
    # The default is longer than most deploys and migrations.
    ALERT_PAUSE_AGE: float = option(3600.0, values.positive_seconds)
    # None is an hour, or STALL_AFTER if that is longer.
    ALERT_DUE_AGE: float | None = option(None, _PERIOD)
    ALERT_SKIPPED: int = option(100, values.count)
    # The default equals that of `max_attempts`. Without a limit, django-q2 redelivers for ever.
    Q2_MAX_DELIVERIES: int = option(5, values.count)

    @property
    def environment(self) -> str:
        return self.ENVIRONMENT or ("development" if settings.DEBUG else "production")


_caches: list[Any] = []


def cached_until_settings_change(function: T) -> T:
    cached: Any = cache(function)  # type: ignore[arg-type]
    _caches.append(cached)
    return cached  # type: ignore[no-any-return]


def forget(**kwargs: Any) -> None:
    for cached in _caches:
        cached.cache_clear()


setting_changed.connect(forget)


@cached_until_settings_change
def config() -> Config:
    try:
        return Config(**checked(Config, getattr(settings, "DEADLETTER", {}), "key"))
    except ValueError as error:
        raise ImproperlyConfigured(f"DEADLETTER: {error}") from error
