"""The Django app, which registers the system checks and creates the default groups."""

import sys

from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate
from django.utils.translation import gettext_lazy as _

from .core.process_one import exit_on_sigterm

# This is the first of our code to run, and loading the project's models and checks may take long.
if sys.argv[1:2] == ["runworker"] or sys.argv[1:3] == ["deadletter", "worker"]:
    exit_on_sigterm()


class DeadLetterConfig(AppConfig):
    name = "django_deadletter"
    verbose_name = _("Jobs and dead letters")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from .client.enqueuer import follow_requests
        from .monitoring import checks  # noqa: F401
        from .services.roles import create_groups

        post_migrate.connect(create_groups, sender=self)
        follow_requests()
        if apps.is_installed("django_prometheus"):
            from .monitoring.metrics.prometheus import join_django_prometheus

            join_django_prometheus()
