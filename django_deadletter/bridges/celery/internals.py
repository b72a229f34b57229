"""Checks that the installed Celery still has the undocumented names that the bridge relies on."""

from pkgutil import resolve_name
from typing import Any

import celery
from django.core import checks

# The oldest and the newest series that the bridge is written for. The extra has the same oldest.
OLDEST, NEWEST = (5, 5), (5, 7)

_ATTRIBUTES = (
    "billiard.einfo:ExceptionWithTraceback",
    "celery.app.task:Task.Request",
    "celery.app.task:Task.__trace__",
    "celery.app.trace:build_tracer",
    "celery.worker.request:Request._already_cancelled",
    "celery.worker.request:Request._already_revoked",
    "celery.worker.request:Request.cancel",
    "celery.worker.request:Request.on_failure",
    "celery.worker.request:Request.on_timeout",
    "celery.worker.request:Request.request_dict",
    "celery.worker.request:Request.time_start",
    "celery.worker.request:Request.worker_pid",
)
# Names that no class has: each with the function that sets it, or takes it as a parameter.
_IN_FUNCTIONS = (
    ("_orig_run", "celery.app.autoretry:add_autoretry_behaviour"),
    ("return_ok", "celery.worker.request:Request.on_failure"),
)
_HINT = (
    f'Install "celery>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}", or a release of '
    "django-deadletter that supports yours."
)


def check_celery(**kwargs: Any) -> list[checks.CheckMessage]:
    if problem := problem_with_names():
        return [checks.Error(problem, _HINT, id="django_deadletter.E005")]
    if OLDEST <= celery.VERSION[:2] <= NEWEST:
        return []
    problem = f"The bridge relies on Celery's internals, and is untested with {celery.__version__}."
    return [checks.Warning(problem, _HINT, id="django_deadletter.W008")]


def problem_with_names() -> str:
    """Return a sentence that lists the names that are gone, or "" if none is."""
    gone = [path for path in _ATTRIBUTES if not _exists(path)]
    gone += [f"{name} in {path}" for name, path in _IN_FUNCTIONS if not _uses(path, name)]
    listed = ", ".join(gone)
    return listed and f"Celery {celery.__version__} lacks what the bridge relies on: {listed}."


def _exists(path: str) -> bool:
    try:
        resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def _uses(path: str, name: str) -> bool:
    if not _exists(path):
        return False
    # A function that another library has wrapped shows nothing of Celery's own code.
    function = resolve_name(path)
    code = getattr(function, "__code__", None)
    if not code or not function.__globals__["__name__"].startswith("celery."):
        return True
    return name in (*code.co_names, *code.co_varnames)
