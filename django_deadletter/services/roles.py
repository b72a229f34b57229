"""Who may do what, and the groups that `migrate` makes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any, Protocol, TypeVar

from django.apps import AppConfig, apps
from django.contrib.auth import get_backends, get_user_model
from django.core.exceptions import FieldError, ImproperlyConfigured, PermissionDenied
from django.db import router
from django.db.models import Model, Q, QuerySet
from django.utils.translation import gettext as _

from ..core import values
from ..core.conf import config
from ..models import DeadLetter, Job
from ..store import db, tags
from ..store.dead_letters import replays
from ..store.sets import ids_of

VIEW = "view_deadletter"
REPLAY = "replay_deadletter"
BULK_REPLAY = "bulk_replay_deadletter"
DISMISS = "dismiss_deadletter"
CONTROL = "control_deadletter"
SETTLE = "settle_deadletter"
EDIT = "edit_deadletter"
REVEAL = "reveal_deadletter"
APPROVE = "approve_deadletter"
ERASE = "erase_deadletter"
SCHEDULE = "schedule_deadletter"

M = TypeVar("M", bound=Model)
# The tasks and the tags that the ACCESS hook names.
_Narrowing = tuple[tuple[str, ...], tuple[str, ...]]

_VIEW = (VIEW, "view_job", "view_replay", "view_auditevent")
# None is every permission of the app.
GROUPS: dict[str, tuple[str, ...] | None] = {
    "Dead letter viewers": _VIEW,
    "Dead letter operators": (*_VIEW, REPLAY, BULK_REPLAY, DISMISS, CONTROL),
    "Dead letter schedulers": (*_VIEW, SCHEDULE),
    "Dead letter supervisors": None,
}

# How many people a page names, and how many are asked about to find them.
_PEOPLE_NAMED = 5
_PEOPLE_ASKED = 25


class NotAllowed(PermissionDenied):
    """
    A user lacks a permission, or the ACCESS hook narrows it.

    `allows` tells who may instead. It is None if the refusal is about no rows in particular.
    """

    def __init__(
        self, message: str, permission: str, allows: Callable[[Any], bool] | None = None
    ) -> None:
        super().__init__(message)
        self.permission, self.allows = permission, allows


class User(Protocol):
    @property
    def pk(self) -> Any: ...

    def get_username(self) -> str: ...


@dataclass(frozen=True)
class _ShellUser:
    """Whoever runs a command in a project without users. Access to the shell allows everything."""

    name: str
    pk = ""
    is_active = True

    def get_username(self) -> str:
        return self.name

    def has_perm(self, permission: str) -> bool:
        return True


def find_user(username: str) -> User:
    """Return the user that a command's `--as` names."""
    if not apps.is_installed("django.contrib.auth"):
        return _ShellUser(username)
    model = get_user_model()
    try:
        return model._default_manager.get_by_natural_key(username)
    except model.DoesNotExist:
        raise PermissionDenied(_("There is no user %(name)r.") % {"name": username}) from None


def may(user: Any, permission: str) -> bool:
    # Django's own backend refuses inactive users, but another one may not.
    active = user.is_active and hasattr(user, "has_perm")
    return bool(active and user.has_perm(f"django_deadletter.{permission}"))


def require(user: User, permission: str, letter_ids: Collection[int] = ()) -> None:
    """Raise `PermissionDenied` unless the user has the permission for all these dead letters."""

    def allows(other: Any) -> bool:
        return covers(other, permission, replays.letters(letter_ids))

    _require_permission(user, permission, allows if letter_ids else None)
    if other := _first_outside(user, permission, letter_ids):
        raise NotAllowed(
            _("%(name)s may not do that to dead letter %(id)s of %(task)s.")
            % {"name": user.get_username(), "id": other.pk, "task": other.task},
            permission,
            allows,
        )


def _require_permission(user: User, permission: str, allows: Callable[[Any], bool] | None) -> None:
    if not may(user, permission):
        raise NotAllowed(
            _("%(name)s is not an active user with the permission %(permission)s.")
            % {"name": user.get_username(), "permission": f"django_deadletter.{permission}"},
            permission,
            allows,
        )


def _first_outside(user: User, permission: str, letter_ids: Collection[int]) -> DeadLetter | None:
    if not letter_ids or whole_tasks(user, permission) is None:
        return None
    # All are read, because asking for the first has the database look up their tags one by one.
    with db.for_large_joins(parallel=False):
        found = ids_of(outside(user, permission, replays.around(letter_ids)))
    others = set(found).intersection(letter_ids)
    return replays.letters([min(others)]).first() if others else None


def require_for_job(user: User, permission: str, job_id: int) -> None:
    def allows(other: Any) -> bool:
        return covers(other, permission, Job.objects.filter(pk=job_id), "pk")

    _require_permission(user, permission, allows)
    if not allows(user):
        text = _("%(name)s may not do that to job %(id)s.")
        raise NotAllowed(text % {"name": user.get_username(), "id": job_id}, permission, allows)


def people_who(permission: str, allows: Callable[[Any], bool]) -> list[str]:
    """Return the names of a few people who can use a permission in the admin, superusers last."""
    found: dict[Any, Any] = {}
    for backend in get_backends():
        if with_perm := getattr(backend, "with_perm", None):
            try:
                holders = with_perm(f"django_deadletter.{permission}")
                found |= {u.pk: u for u in holders.order_by("is_superuser", "pk")[:_PEOPLE_ASKED]}
            except FieldError:  # The project's users do not have Django's groups.
                continue
    staff = (user for user in found.values() if getattr(user, "is_staff", False))
    able = (user for user in staff if may(user, VIEW) and allows(user))
    return [str(user.get_username()) for user in islice(able, _PEOPLE_NAMED)]


def may_be_named_to(user: Any, other: Any) -> bool:
    """Return False if the ACCESS hook narrows two users differently, as for two tenants."""
    own, others = _narrowings(user, VIEW), _narrowings(other, VIEW)
    return not own or not others or own == others


def groups_with(permission: str) -> list[str]:
    groups = apps.get_model("auth", "Group").objects.filter(
        permissions__codename=permission, permissions__content_type__app_label="django_deadletter"
    )
    return list(groups.order_by("name").values_list("name", flat=True)[:_PEOPLE_NAMED])


def covers(user: Any, permission: str, rows: QuerySet[Any], job: str = "job_id") -> bool:
    """Return whether the user has the permission for every one of these rows."""
    return may(user, permission) and not outside(user, permission, rows, job).exists()


def within(user: Any, permission: str, rows: QuerySet[M], job: str = "job_id") -> QuerySet[M]:
    """
    Return the rows that the project's ACCESS hook leaves to this user.

    The rows must have a `task`, and a job's id in the column that `job` names.
    """
    for tasks, names in _narrowings(user, permission):
        tagged = tags.any_of(rows.exclude(task__in=tasks), names, job)
        rows = rows.filter(Q(task__in=tasks) | tagged)
    return rows


def outside(user: Any, permission: str, rows: QuerySet[M], job: str = "job_id") -> QuerySet[M]:
    """Return the rows that `within` leaves out."""
    narrowings = _narrowings(user, permission)
    left_out = [~Q(task__in=tasks) & ~tags.exists(names, job) for tasks, names in narrowings]
    return rows.filter(reduce(or_, left_out)) if left_out else rows.none()


def covers_all_in_view(user: Any, permission: str) -> bool:
    """Return whether the ACCESS hook narrows a permission no further than it narrows viewing."""
    return _narrowings(user, permission) == _narrowings(user, VIEW)


def whole_tasks(user: Any, permission: str) -> set[str] | None:
    """Return the tasks all of whose jobs the ACCESS hook leaves to this user, or None for all."""
    each = [set(tasks) for tasks, _names in _narrowings(user, permission)]
    return set.intersection(*each) if each else None


def _narrowings(user: Any, permission: str) -> list[_Narrowing]:
    """
    Return the hook's limits for a permission and for viewing.

    Both apply, because nobody may act on what they may not see.
    """
    answers = (_ask_hook(user, each) for each in dict.fromkeys([permission, VIEW]))
    return [answer for answer in dict.fromkeys(answers) if answer is not None]


def _ask_hook(user: Any, permission: str) -> _Narrowing | None:
    if not config().ACCESS:
        return None
    try:
        answer = values.function(config().ACCESS)(user, permission.removesuffix("_deadletter"))
        if answer is None:
            return None
        for key in values.mapping(answer).keys() - {"tasks", "tags"}:
            raise ValueError(values.unknown("key", key, ["tasks", "tags"]))
        tasks, names = (values.texts(answer.get(key, ())) for key in ("tasks", "tags"))
    except ValueError as error:
        raise ImproperlyConfigured(f'DEADLETTER["ACCESS"]: {error}') from error
    return tasks, names


def to_replay(bulk: bool) -> str:
    return BULK_REPLAY if bulk else REPLAY


def create_groups(app_config: AppConfig, using: str, **kwargs: Any) -> None:
    """Create the groups after `migrate`. It only adds, so an upgrade brings its new permissions."""
    registry = kwargs.get("apps", apps)
    try:
        groups = registry.get_model("auth", "Group")
        registry.get_model("django_deadletter", "DeadLetter")
    except LookupError:  # Not installed, or not migrated yet.
        return
    if not router.allow_migrate_model(using, groups):
        return
    from django.contrib.auth.management import create_permissions

    # Django's own receiver runs after this one if our app is listed before `auth`.
    create_permissions(app_config, verbosity=0, using=using, apps=registry)
    permissions = registry.get_model("auth", "Permission").objects.using(using)
    ours = list(permissions.filter(content_type__app_label=app_config.label))
    for name, codenames in GROUPS.items():
        group = groups.objects.using(using).get_or_create(name=name)[0]
        granted = group.permissions.through.objects.using(using)
        had = set(granted.filter(group=group).values_list("permission", flat=True))
        for permission in ours:
            if permission.pk not in had and (codenames is None or permission.codename in codenames):
                granted.create(group_id=group.pk, permission_id=permission.pk)
