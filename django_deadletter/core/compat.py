"""Django's tasks framework: built in from 6.0, and the django-tasks backport on 5.2."""

from typing import TYPE_CHECKING

import django
from django.core.exceptions import ImproperlyConfigured
from django.utils.version import get_version_tuple

if TYPE_CHECKING or django.VERSION >= (6, 0):
    from django.tasks import signals, task, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.backends.immediate import ImmediateBackend
    from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
else:
    import django_tasks

    # pip only warns when a later installation downgrades it.
    if get_version_tuple(django_tasks.__version__) < (0, 12):
        raise ImproperlyConfigured(
            "On Django 5.2, django-deadletter needs django-tasks 0.12 or later, and "
            f"{django_tasks.__version__} is installed. `pip check` shows the conflict. Wagtail "
            "pins an older one until its release 7.3, so upgrade Wagtail if you use it."
        )
    from django_tasks import signals, task, task_backends
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.backends.immediate import ImmediateBackend
    from django_tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.exceptions import TaskResultDoesNotExist

__all__ = [
    "BaseTaskBackend",
    "ImmediateBackend",
    "InvalidTask",
    "Task",
    "TaskContext",
    "TaskError",
    "TaskResult",
    "TaskResultDoesNotExist",
    "TaskResultStatus",
    "signals",
    "task",
    "task_backends",
]
