from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class DeadLetterConfig(AppConfig):
    name = "django_deadletter"
    verbose_name = _("Jobs and dead letters")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks  # noqa: F401
