"""The app that switches the Celery bridge on."""

from django.apps import AppConfig
from django.core import checks

from ..requirements import require


class CeleryBridgeConfig(AppConfig):
    name = "django_deadletter.bridges.celery"
    label = "django_deadletter_celery"

    def ready(self) -> None:
        require(self.name, module="celery", extra="celery", installed_apps=[])
        from ...policy import sources
        from . import signal_handlers  # noqa: F401
        from .internals import check_celery
        from .source import CelerySource, check_app

        checks.register(check_app)
        checks.register(check_celery)
        sources.register(CelerySource())
