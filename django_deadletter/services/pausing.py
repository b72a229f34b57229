"""Pause or resume a queue, a task or a service, and reset a breaker."""

import hashlib
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from django.utils import timezone
from django.utils.translation import gettext as _

from ..backend import DeadLetterBackend
from ..core import values
from ..core.compat import task_backends
from ..core.conf import config
from ..core.text import one_line
from ..models import AuditEvent, Job, Key
from ..models.base import as_aware, as_local
from ..models.job import UNFINISHED_STATES
from ..models.key import BREAKERS, PAUSES, scope_of
from ..policy.definitions import define, find_definition
from ..policy.names import declared_tasks
from ..store import audit, counters, db, pauses
from ..store.audit import Actor
from ..store.status import gauges, stalls
from . import auditing, roles
from .exceptions import Changed, Refused
from .visibility import visible

Action = AuditEvent.Action
Kind = Key.Kind

_PAUSED = {
    "queue": Action.PAUSE_QUEUE,
    "task": Action.PAUSE_TASK,
    "service": Action.PAUSE_SERVICE,
}
_RESUMED = {
    "queue": Action.RESUME_QUEUE,
    "task": Action.RESUME_TASK,
    "service": Action.RESUME_SERVICE,
}
_MOST_DAYS = 366


def known(kind: Kind) -> list[str]:
    """Return the names of the queues, the tasks or the services in the running code."""
    if kind == Kind.SERVICE_PAUSE:
        return sorted(config().SERVICES)
    if kind == Kind.TASK_PAUSE:
        return sorted(declared_tasks())
    ours = (backend for backend in task_backends.all() if isinstance(backend, DeadLetterBackend))
    return sorted({name for backend in ours for name in backend.queues or ["default"]})


def in_use(kind: Kind) -> list[str]:
    """Return the `known` names, and any other queue that a task, a worker or a job has."""
    names = set(known(kind))
    if kind == Kind.QUEUE_PAUSE:
        finished = {queue for queue, _state in counters.of(counters.totals(), "finished")}
        names |= finished - {counters.OTHER}
        names |= {task.queue_name for task in declared_tasks().values()}
        names |= {queue for worker in stalls.live_workers() for queue in worker.queues}
        for state in UNFINISHED_STATES:
            names |= {queue for queue, *_counts in gauges.jobs(state)}
    return sorted(names)


def permitted(user: Any, kind: Kind, names: Collection[str]) -> list[str]:
    """
    Return those of `names` that this user may pause and resume.

    A queue or a service holds everybody's jobs, so pausing one takes a user whom the ACCESS hook
    does not restrict.
    """
    if not roles.may(user, roles.CONTROL):
        return []
    if (tasks := roles.whole_tasks(user, roles.CONTROL)) is None:
        return list(names)
    return [name for name in names if scope_of(kind) == "task" and name in tasks]


def name_of(key: Key) -> str:
    """Return the name of a pause's queue or service, or the current name of its task."""
    return find_definition(key.task).name if key.scope == "task" else key.task


def find(kind: Kind, name: str) -> str:
    """
    Return the current name of what a person typed, or raise `Refused`.

    The name is looked up, and never imported.
    """
    names, name = in_use(kind), one_line(name, 2000)
    if name in names:
        return name
    if kind == Kind.TASK_PAUSE:
        for definition in map(define, declared_tasks().values()):
            if name in definition.names:
                return definition.name
    column = scope_of(kind)
    is_paused = pauses.in_force().filter(kind=kind, task=name).exists()
    if is_paused or (column != "service" and Job.objects.filter(**{column: name}).exists()):
        return name_of(Key(kind=kind, task=name))
    # A function's name alone is too unlike the dotted name for `values.unknown` to suggest it.
    if whole := [other for other in names if other.endswith(f".{name}")]:
        raise Refused(f"Unknown {column} {name!r} (did you mean {whole[0]!r}?).")
    raise Refused(f"U{values.unknown(column, name, names)[1:]}.")


def checked_until(until: datetime | None) -> float | None:
    """Return the end of a pause as a timestamp, or None if it has no end."""
    if until is None:
        return None
    end = as_aware(until, timezone.get_current_timezone()).timestamp()
    if (seconds := end - db.now()) <= 0:
        raise Refused(_("That time has passed."))
    if seconds > _MOST_DAYS * 86400:
        raise Refused(_("End the pause within %(days)s days.") % {"days": _MOST_DAYS})
    return end


def pause(
    kind: Kind,
    name: str,
    *,
    user: roles.User,
    reason: str,
    until: datetime | None = None,
    seen: str | None = None,
) -> AuditEvent:
    """
    Pause a queue, a task or a service.

    Running jobs go on, and pausing again changes the end and the reason. With `seen`, it replaces
    only the pause of that `version`.
    """
    roles.require(user, roles.CONTROL)
    require(user, kind, name := find(kind, name))
    reason, end = auditing.checked_reason(reason), checked_until(until)
    names = find_definition(name).names if kind == Kind.TASK_PAUSE else (name,)
    with db.transaction():
        db.lock_name(f"{kind} {name}")
        if seen is not None and version(keys_of(kind, name)) not in ("", seen):
            text = _("%(name)s is paused already. Nothing was changed.")
            raise Changed(text % {"name": name})
        pauses.pause(kind, names, end, reason)
        return _record(_PAUSED[scope_of(kind)], kind, name, user, reason, until=end)


def keys_of(kind: Kind, name: str) -> list[Key]:
    """Return the keys of a pause that is in force. A task has one for each of its names."""
    return [key for key in pauses.in_force().filter(kind=kind) if name_of(key) == name]


def version(keys: Collection[Key]) -> str:
    """Return text that changes when the pause of these keys is replaced. It is empty for none."""
    if (key := min(keys, key=lambda each: (each.paused_at, each.pk), default=None)) is None:
        return ""
    # Any other hold's end and note change with every failure.
    facts = (key.paused_until, key.note) if key.kind in PAUSES.values() else ()
    return hashlib.sha256(ascii((key.pk, key.paused_at, *facts)).encode()).hexdigest()


def _in_force_with(key: Key) -> list[Key]:
    """Return the keys of the pause or the tripped breaker that this key is part of."""
    if key.kind in BREAKERS:
        return list(pauses.in_force().filter(pk=key.pk))
    return keys_of(Kind(key.kind), name_of(key))


def paused_by(key: Key, user: roles.User) -> str:
    """Return who made a pause what it is, or "" if the audit log does not show this user that."""
    if key.kind not in PAUSES.values():
        return ""
    since = as_local(datetime.fromtimestamp((key.paused_at or 0) - 1, UTC))
    entries = AuditEvent.objects.filter(
        action=_PAUSED[key.scope], at__gte=since, **{f"details__{key.scope}": name_of(key)}
    )
    return visible(user, entries).order_by("at", "pk").values_list("actor", flat=True).last() or ""


def resume(key: Key, *, user: roles.User, reason: str, seen: str | None = None) -> AuditEvent:
    """End the pause that this key is part of, or reset its breaker. `seen` is its `version`."""
    kind, name = Kind(key.kind), name_of(key)
    require(user, kind, name)
    reason = auditing.checked_reason(reason)
    with db.transaction():
        db.lock_name(f"{kind} {name}")
        keys = _in_force_with(key)
        if seen is not None and version(keys) not in ("", seen):
            raise Changed(
                _(
                    "This pause has changed since you opened the form, so nothing was done. "
                    "Look at it again, and confirm if you still want to."
                )
            )
        # Each tenant may have a breaker of its own. It is read while its jobs are still blocked.
        label = pauses.concurrency_keys(keys).get(key.pk)
        if not pauses.resume([each.digest for each in keys]):
            raise Refused(_("%(name)s is no longer paused.") % {"name": name})
        action = Action.RESET_BREAKER if kind in BREAKERS else _RESUMED[key.scope]
        return _record(action, kind, name, user, reason, **({"key": label} if label else {}))


def may_pause_anything(user: Any) -> bool:
    # Tags alone leave a user no whole task to pause.
    return roles.may(user, roles.CONTROL) and roles.whole_tasks(user, roles.CONTROL) != set()


def require(user: roles.User, kind: Kind, name: str) -> None:
    roles.require(user, roles.CONTROL)
    if not permitted(user, kind, [name]):
        text = _("%(user)s may not pause or resume all the jobs of %(name)s.")
        raise roles.NotAllowed(
            text % {"user": user.get_username(), "name": name},
            roles.CONTROL,
            lambda other: bool(permitted(other, kind, [name])),
        )


def _record(
    action: Action, kind: Kind, name: str, user: roles.User, reason: str, **details: Any
) -> AuditEvent:
    scope = scope_of(kind)
    return audit.record_one(
        action,
        task=name if scope == "task" else "",
        actor=Actor.of(user),
        reason=reason,
        details={scope: name, **details},
    )
