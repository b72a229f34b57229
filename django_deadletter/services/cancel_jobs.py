"""Cancel any number of jobs from application code."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from django.db.models import QuerySet

from ..core.compat import Task
from ..core.text import one_line
from ..execution import cancelling
from ..models import AuditEvent, Job, Key, Tag
from ..models.job import UNFINISHED
from ..payloads.redaction import MASK, Redactor
from ..policy.definitions import find_definition
from ..store import audit, db
from ..store.audit import Actor
from ..store.dead_letters import replays
from ..store.sets import can_be_id, id_set
from . import auditing, pausing

# For so many jobs the audit entry names each, and their own secrets are masked in the reason.
_MOST_NAMED = 20


def cancel_jobs(
    ids: Iterable[int | str] | int | str | None = None,
    *,
    task: "Task[Any, Any] | str | None" = None,
    tag: str | None = None,
    reason: str,
) -> int:
    """
    Cancel the unfinished jobs that match all that is given, and return how many.

    It works in the caller's transaction. A job that runs is stopped by its worker, a little later.
    One that waits in a replay leaves it, and its dead letter is open again.
    """
    if ids is None and task is None and tag is None:
        raise ValueError("cancel_jobs() needs ids, a task or a tag. It never cancels every job.")
    reason = auditing.checked_reason(reason)
    jobs = _matching(ids, task, tag)
    with db.transaction():
        # This comes first, so that a job which a replay releases meanwhile is locked below.
        withdrawn = replays.withdraw(jobs)
        uncancelled = jobs.filter(cancel="")
        locked = cancelling.lock(uncancelled.filter(UNFINISHED) if ids is None else uncancelled)
        if not (count := len(locked) + len(withdrawn)):
            return 0
        named = [*locked[:_MOST_NAMED], *withdrawn][:_MOST_NAMED]
        reason = auditing.without_secrets_of(named, reason)
        tasks = cancelling.cancel_locked(locked, reason) + Counter(withdrawn.values())
        action, actor = AuditEvent.Action.CANCEL_JOB, Actor.system("code")
        if count <= _MOST_NAMED:
            audit.record_for_jobs(action, named, actor=actor, reason=reason)
        else:
            audit.record_for_tasks(action, tasks, actor=actor, reason=reason)
    return count


def _matching(ids: Any, task: Any, tag: Any) -> QuerySet[Job]:
    jobs = Job.objects.all()
    if ids is not None:
        given = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
        jobs = jobs.filter(pk__in=id_set(filter(can_be_id, map(_id, given))))
    if task is not None:
        name = task.module_path if isinstance(task, Task) else _text(task, "task")
        definition = find_definition(name)
        if isinstance(task, str) and definition.function is None:
            # This raises for a name that no job has either, which would cancel nothing in silence.
            pausing.find(Key.Kind.TASK_PAUSE, name)
        jobs = jobs.filter(task__in={name, *definition.names})
    if tag is not None:
        name = one_line(_text(tag, "tag"))
        if MASK in name or "***" in name or Redactor().text(name) != name:
            raise ValueError(
                "That tag looks like a secret or an address. It is stored masked, so other jobs "
                "may share it. Tag jobs with an id, such as 'customer:17'."
            )
        jobs = jobs.filter(pk__in=Tag.objects.filter(name=name).values("job_id"))
    return jobs


def _id(given: object) -> int:
    if isinstance(given, int | str) and (text := str(given).strip()).isdecimal():
        return int(text)
    raise ValueError(f"A job's id is a number, such as `result.id`, and not {given!r:.50}.")


def _text(given: object, what: str) -> str:
    if isinstance(given, str) and given.strip():
        return given.strip()
    raise ValueError(f"`{what}` names one {what}, and cannot be {given!r:.50}.")
