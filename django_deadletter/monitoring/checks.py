"""System checks, so that wrong settings fail at start-up and not in the first job."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import find_commands
from django.db import DEFAULT_DB_ALIAS
from django.urls import get_resolver

from ..backend import DeadLetterBackend
from ..client import middleware
from ..client.decorator import BadOption, check_against
from ..core import values
from ..core.compat import task_backends
from ..core.conf import Config, checked, config
from ..errors import UnknownTask
from ..policy import sources
from ..policy.definitions import define
from ..policy.names import declared_tasks, find_task, import_task_modules, scheduled_in_settings
from ..policy.options import check_options
from ..store import db
from .doctor.context import Context
from .doctor.database import atomic_across_databases
from .metrics.access import HOW_TO_OPEN, is_closed

# The tag of the checks that a worker runs. They import no task, because its supervisor must not.
TAG = "django_deadletter"


def _check_module(path: str) -> None:
    if find_spec(path) is None:
        raise ValueError(f"there is no module {path!r}")


# The settings that hold a dotted path or a list of them, and what each path has to be.
_PATHS: dict[str, Callable[[str], object]] = {
    "ACCESS": values.function,
    "MIDDLEWARE": values.function,
    "TASK_MODULES": _check_module,
}


@checks.register(TAG)
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    given = getattr(settings, "DEADLETTER", {})
    if isinstance(given, dict):
        problems = [problem for item in given.items() for problem in _problems_of(*item)]
    else:
        problems = [f"DEADLETTER: expected a dictionary, got a {type(given).__name__}"]
    problems = problems or list(_problem_from('DEADLETTER["MIDDLEWARE"]', middleware.hooks, "wrap"))
    problems = problems or list(_unknown_services_in_settings())
    return [checks.Error(problem, id="django_deadletter.E001") for problem in problems]


def _problems_of(key: str, value: Any) -> Iterator[str]:
    where = f'DEADLETTER["{key}"]'
    if problems := list(_problem_from("DEADLETTER", checked, Config, {key: value}, "key")):
        yield from problems
    elif value is None:
        return
    elif key == "POLICY":
        yield from _problems_of_policy(where, value)
        if value.get("schedule"):
            yield f"{where}: schedule: it would apply to every task, so give it in OVERRIDES"
    elif key == "OVERRIDES":
        for name, options in value.items():
            yield from _problem_from(where, values.text, name)
            yield from _problems_of_policy(f'{where}["{name}"]', options)
    elif key in _PATHS and value:
        for path in [value] if isinstance(value, str) else value:
            yield from _problem_from(where, _PATHS[key], path)


def _problems_of_policy(where: str, options: Any) -> Iterator[str]:
    each = [dict([item]) for item in options.items()] if isinstance(options, dict) else [options]
    for option in each:
        yield from _problem_from(where, check_options, option)


def _unknown_services_in_settings() -> Iterator[str]:
    policies = {f'["OVERRIDES"]["{name}"]': options for name, options in config().OVERRIDES.items()}
    for where, options in {'["POLICY"]': config().POLICY, **policies}.items():
        for service in sorted(set(options.get("uses", ())) - config().SERVICES.keys()):
            yield f"DEADLETTER{where}: uses: {_unknown_service(service)}"


def _unknown_service(name: str) -> str:
    unknown = values.unknown("service", name, config().SERVICES)
    return f'{unknown}. Name it in DEADLETTER["SERVICES"].'


def _problem_from(where: str, check: Callable[..., object], *arguments: Any) -> Iterator[str]:
    """Call `check`, and yield the text of the error that it raises, if any."""
    try:
        check(*arguments)
    except Exception as error:  # A dotted path imports the project's code, so it may be any.
        text = str(error) if isinstance(error, ValueError | ImproperlyConfigured) else repr(error)
        yield text if text.startswith(where) else f"{where}: {text}"


@checks.register(TAG)
def check_database(**kwargs: Any) -> list[checks.CheckMessage]:
    connection = db.connection()
    if connection.vendor == "postgresql" or (
        connection.vendor == "sqlite" and connection.Database.sqlite_version_info >= (3, 35)
    ):
        return []
    problem = f"Jobs need PostgreSQL, or SQLite 3.35 or later. {connection.alias!r} is neither."
    hint = "A database router can send the app django_deadletter to another database."
    return [checks.Error(problem, hint, id="django_deadletter.E002")]


@checks.register()
def check_overrides(**kwargs: Any) -> list[checks.CheckMessage]:
    if check_settings():
        return []
    return [
        checks.Warning(problem, id="django_deadletter.W001")
        for name in config().OVERRIDES
        for problem in _problem_from(f'DEADLETTER["OVERRIDES"]["{name}"]', _check_override, name)
    ]


def _check_override(name: str) -> None:
    try:
        task = find_task(name)
    except UnknownTask as error:
        if function := sources.find(name):
            return check_against(function, check_options(config().OVERRIDES[name]))
        unknown = values.unknown("task", name, declared_tasks())
        raise ValueError(f"{unknown}. {error.reason}") from None
    if task.module_path != name:
        raise ValueError(f"only a task's own name counts here (did you mean {task.module_path!r}?)")
    return check_against(task.func, check_options(config().OVERRIDES[name]))


@checks.register()
def check_tasks(**kwargs: Any) -> list[checks.CheckMessage]:
    if check_settings():
        return []
    problems = {str(e) for e in import_task_modules().values() if isinstance(e, BadOption)}
    tasks = declared_tasks()
    for name in scheduled_in_settings():
        with suppress(UnknownTask):
            tasks[name] = find_task(name)
    for name, task in tasks.items():
        definition = define(task)
        for service in set(definition.policy.uses) - config().SERVICES.keys():
            problems.add(f"{name} uses an {_unknown_service(service)}")
        if definition.policy.schedule:
            try:
                definition.check(definition.arguments((), {}))
            except TypeError as error:
                problems.add(f"{name} has a schedule, so it cannot need arguments. {error}")
    return [checks.Error(problem, id="django_deadletter.E003") for problem in sorted(problems)]


@checks.register()
def check_routing(**kwargs: Any) -> list[checks.CheckMessage]:
    """Warn of atomic tasks whose success cannot commit together with their writes."""
    if db.connection().alias == DEFAULT_DB_ALIAS or check_settings():
        return []
    return [
        checks.Warning(f"{each.subject}: {each.problem}", each.fix, id="django_deadletter.W007")
        for each in atomic_across_databases(Context())
    ]


@checks.register()
def check_runworker(**kwargs: Any) -> list[checks.CheckMessage]:
    """Warn if another app has a `runworker` too. Django silently takes the first app's."""
    first, *others = (
        app.name
        for app in apps.get_app_configs()
        if app.name == "django_deadletter" or "runworker" in find_commands(f"{app.path}/management")
    )
    ours = "`manage.py deadletter worker`"
    if first != "django_deadletter":
        problem = f"`manage.py runworker` is the command of {first}, which hides ours."
        hint = f"Run jobs with {ours}, and add this id to SILENCED_SYSTEM_CHECKS."
        return [checks.Warning(problem, hint, id="django_deadletter.W002")]
    return [
        checks.Warning(
            f"Our `manage.py runworker` hides the command of {other}.",
            f"If you need theirs, list {other} first in INSTALLED_APPS and run jobs with {ours}.",
            id="django_deadletter.W003",
        )
        for other in others
    ]


@checks.register(checks.Tags.urls)
def check_metrics_view(**kwargs: Any) -> list[checks.CheckMessage]:
    """Warn of a metrics view that is in the project's URLs and would refuse every request."""
    if check_settings() or not is_closed() or not getattr(settings, "ROOT_URLCONF", None):
        return []
    views = map(inspect.unwrap, _views(get_resolver()))
    names = {(view.__module__, getattr(view, "__name__", "")) for view in views}
    if ("django_deadletter.views", "metrics") not in names:
        return []
    problem = "The metrics view is in your URLs, but it is closed and refuses every request."
    return [checks.Warning(problem, HOW_TO_OPEN, id="django_deadletter.W006")]


def _views(route: Any) -> Iterator[Callable[..., Any]]:
    """Yield the views under a route. Django's own checks report entries that are no routes."""
    if view := getattr(route, "callback", None):
        yield view
    for inner in getattr(route, "url_patterns", ()):
        yield from _views(inner)


def unknown_queues(queues: Iterable[str]) -> Iterator[str]:
    """Yield a warning for each queue that no backend has. Older code may have left jobs there."""
    ours = [backend for backend in task_backends.all() if isinstance(backend, DeadLetterBackend)]
    if all(backend.queues for backend in ours):
        known = {name for backend in ours for name in backend.queues}
        yield from (
            f"Warning: {values.unknown('queue', q, known)}" for q in queues if q not in known
        )
