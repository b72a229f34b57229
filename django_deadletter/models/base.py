"""What all our models share: one database, and one way to store a time."""

from datetime import UTC, datetime, tzinfo
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from django.apps import apps
from django.conf import settings
from django.db import models, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

M = TypeVar("M", bound=models.Model)


def database() -> str:
    """Return the alias that every statement uses. A replica may lag, so reads use it too."""
    return router.db_for_write(_job())


@cache
def _job() -> type[models.Model]:
    return apps.get_model("django_deadletter", "Job")


class PrimaryManager(models.Manager[M]):
    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or database())


class Model(models.Model):
    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        # Rows change only through the services, so there is nothing else to permit.
        default_permissions: ClassVar[tuple[str, ...]] = ()


def as_local(moment: datetime) -> datetime:
    """Return an aware time in the form that USE_TZ asks for."""
    if settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


def as_aware(moment: datetime, zone: tzinfo | None = None) -> datetime:
    """Return a time as an aware one. A naive time is taken to be in `zone`, or the project's."""
    if timezone.is_aware(moment):
        return moment
    return timezone.make_aware(moment, zone or timezone.get_default_timezone())


if TYPE_CHECKING:
    _DateTimeField = models.DateTimeField[Any, Any]
else:
    _DateTimeField = models.DateTimeField


class InstantField(_DateTimeField):
    """A time that is stored as UTC on SQLite whatever USE_TZ says, as SQLite's clock is UTC."""

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        if connection.vendor != "sqlite" or not isinstance(value, datetime):
            return super().get_db_prep_value(value, connection, prepared)
        return str(as_aware(value).astimezone(UTC).replace(tzinfo=None))

    def from_db_value(
        self, value: datetime | None, expression: Any, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        if value is None or connection.vendor != "sqlite":
            return value
        return as_local(value.replace(tzinfo=UTC))
