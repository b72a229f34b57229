"""Change a dead job before its replay: `preview` gives the diff, and `edit` saves it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from ...core.compat import task_backends
from ...core.text import one_line
from ...models import AuditEvent, DeadLetter, Job
from ...payloads.redaction import Redactor
from ...policy.definitions import find_definition
from ...policy.options import check_options
from ...store import audit, db
from ...store.dead_letters import casework, replays
from .. import auditing, redacted, roles
from ..visibility import visible
from . import changes
from .changes import ABSENT, Change
from .drafts import BadEdit, Draft

RUN_OPTIONS = ("timeout", "max_attempts")


@dataclass(frozen=True)
class Edit:
    """The changes that a person asks for. Whatever they leave out stays as it is."""

    letter: int
    # The dead letter's revision that the person was looking at.
    revision: int
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Arguments that are no longer to be passed.
    removed: tuple[str, ...] = ()
    queue: str | None = None
    # Values for RUN_OPTIONS. None goes back to the task's policy.
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Checked:
    changes: list[Change]
    queue: str
    overrides: dict[str, Any]
    version: int
    redactor: Redactor
    # None where the arguments stay as they are.
    stored: tuple[str, str, list[str]] | None = field(repr=False)


def draft(letter: DeadLetter) -> Draft:
    if letter.state != DeadLetter.State.OPEN:
        raise BadEdit(_("Only an open dead letter can be edited."))
    return Draft.of(Job.objects.get(pk=letter.job_id))


def queues_of(job: Job) -> list[str]:
    """Return the queues that a job may be moved to. A backend that lists none takes any."""
    if job.is_brokered or job.backend not in task_backends.settings:
        return [job.queue]
    return sorted(task_backends[job.backend].queues)


def overrides_of(job: Job) -> dict[str, Any]:
    return dict(json.loads(job.overrides or "{}"))


def preview(wanted: Edit, *, user: roles.User) -> list[Change]:
    """
    Return the redacted diff.

    This needs the permission to edit, because a refusal says something about the stored values.
    """
    roles.require(user, roles.EDIT, [wanted.letter])
    return _check(wanted, user).changes


def edit(wanted: Edit, *, user: roles.User, reason: str) -> AuditEvent:
    roles.require(user, roles.EDIT, [wanted.letter])
    reason = auditing.checked_reason(reason)
    # The project's own code runs before the lock. The revision tells that nothing moved since.
    checked = _check(wanted, user)
    reason = checked.redactor.text(reason)
    with db.transaction():
        replays.lock_open([wanted.letter])
        letter = _unchanged(wanted, user)
        casework.set_run(
            letter, checked.queue, json.dumps(checked.overrides) if checked.overrides else ""
        )
        if checked.stored:
            payload, secrets, tags = checked.stored
            casework.set_arguments(
                letter, payload, secrets, checked.version, tags, find_definition(letter.task).names
            )
        return auditing.record_for_letter(
            AuditEvent.Action.EDIT, letter, user, reason, changes=checked.changes
        )


def _unchanged(wanted: Edit, user: roles.User) -> DeadLetter:
    """Return the dead letter, or raise `BadEdit` if it has changed since the person saw it."""
    letter = DeadLetter.objects.get(pk=wanted.letter)
    if letter.revision != wanted.revision:
        problem = _("It has changed since you opened it, so nothing was saved.")
        event = audit.latest([letter.pk]).get(letter.pk)
        if event and visible(user, AuditEvent.objects.filter(pk=event.pk)).exists():
            problem += f" {event.summary}."
        raise BadEdit(problem)
    return letter


@sensitive_variables()
def _check(wanted: Edit, user: roles.User) -> _Checked:
    letter = _unchanged(wanted, user)
    before = draft(letter)
    job = before.job
    after = before.edited({**wanted.arguments, **dict.fromkeys(wanted.removed, ABSENT)})
    redactor = Redactor.joined([after.redactor, before.redactor, redacted.opened(job)[1]])
    found = changes.between(before.arguments.by_name(), after.arguments.by_name(), redactor)
    queue = job.queue if wanted.queue in (None, job.queue) else _queue(str(wanted.queue), job)
    overrides = _overrides(wanted.overrides, job)
    found += changes.between(_run(job.queue, overrides_of(job)), _run(queue, overrides), redactor)
    if not found:
        raise BadEdit(_("Nothing was changed."))
    stored = None if after is before else after.stored()
    return _Checked(found, queue, overrides, before.definition.policy.version, redactor, stored)


def _run(queue: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    # The names are in brackets, because an argument may be called "queue" or "timeout" too.
    return {f"({name})": value for name, value in {"queue": queue, **overrides}.items()}


def _queue(name: str, job: Job) -> str:
    if (known := queues_of(job)) and name not in known:
        text = _("The backend has no such queue. It has: %(queues)s.")
        raise BadEdit(text % {"queues": ", ".join(known)})
    if not name or one_line(name.strip()) != name:
        raise BadEdit(_("A queue's name is one short line."))
    return name


def _overrides(given: Mapping[str, Any], job: Job) -> dict[str, Any]:
    if given.keys() - set(RUN_OPTIONS):
        raise BadEdit(_("Only the time-out and the attempts can be set for one run."))
    if job.is_brokered and given.get("max_attempts") is not None:
        raise BadEdit(_("Its own queue decides about its attempts."))
    options = {k: v for k, v in {**overrides_of(job), **given}.items() if v is not None}
    try:
        checked = check_options(options)
    except ValueError as error:
        raise BadEdit(str(error)) from None
    # A timedelta has become seconds.
    return options | {"timeout": checked["timeout"]} if "timeout" in options else options
