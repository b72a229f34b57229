from importlib.util import find_spec

from django.apps import AppConfig, apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured


class CeleryBridgeConfig(AppConfig):
    name = "django_deadletter.bridges.celery"
    label = "django_deadletter_celery"

    def ready(self) -> None:
        if not find_spec("celery"):
            raise ImproperlyConfigured(
                f"{self.name} needs `pip install django-deadletter[celery]`."
            )
        if not apps.is_installed("django_deadletter"):
            raise ImproperlyConfigured(f'{self.name} needs "django_deadletter" in INSTALLED_APPS.')
        from ...policy import sources
        from . import receivers  # noqa: F401
        from .source import CelerySource, check_app

        checks.register(check_app)
        sources.register(CelerySource())
