"""What the doctor's checks share: the context that they read, and the findings that they yield."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from ...backend import DeadLetterBackend
from ...core.compat import Task
from ...core.conf import config
from ...errors import UnknownTask
from ...models import Effect, Job
from ...models.job import OWN_SOURCE
from ...policy.definitions import Definition, define
from ...policy.names import declared_tasks, find_task
from ...store import journals
from .call_graph import TaskCalls, calls_of

SAMPLE = 10_000
# How many jobs are read at once. It is small, because one payload may take megabytes.
BATCH = 50
_OWNERS = 500


@dataclass(frozen=True)
class Finding:
    # An error means that jobs will fail with this code, so it should stop a deploy.
    level: Literal["error", "warning"]
    code: str
    subject: str
    problem: str
    fix: str


class Context:
    """The tasks and a sample of the history, each loaded once for all the checks."""

    def __init__(self, sample: int = SAMPLE) -> None:
        self.sample = sample
        # How many jobs may still run, and how many of those were checked against the code.
        self.stored = self.checked = 0

    @cached_property
    def tasks(self) -> "dict[str, Task[Any, Any]]":
        tasks = declared_tasks()
        for name in config().OVERRIDES:
            with suppress(UnknownTask):
                task = find_task(name)
                tasks[task.module_path] = task
        return {n: t for n, t in tasks.items() if isinstance(t.get_backend(), DeadLetterBackend)}

    @cached_property
    def definitions(self) -> list[Definition]:
        return list(map(define, self.tasks.values()))

    @cached_property
    def calls(self) -> dict[str, TaskCalls]:
        return {name: calls_of(task.func) for name, task in self.tasks.items()}

    def kinds(self, definition: Definition) -> set[str]:
        """Return the kinds of entry in a task's source or recent jobs. Either can miss some."""
        recorded = {kind for task, kind in self._recorded_kinds if task in definition.names}
        return self.calls[definition.name].kinds | recorded

    @cached_property
    def _recorded_kinds(self) -> set[tuple[str, str]]:
        jobs = (job for jobs in self.history.values() for job in jobs if job.has_effects)
        owners = [journals.owner_of(job) for job in jobs]
        found: set[tuple[str, str]] = set()
        for start in range(0, len(owners), _OWNERS):
            entries = Effect.objects.filter(owner__in=owners[start : start + _OWNERS])
            found.update(entries.values_list("task", "kind").distinct())
        return found

    @cached_property
    def history(self) -> dict[str, list[Any]]:
        """The newest jobs that succeeded or were skipped, by their stored task name."""
        ended = Job.objects.filter(state__in=["succeeded", "skipped"], source=OWN_SOURCE)
        rows = ended.order_by("-pk").values_list(
            *("id", "task", "state", "attempted_at", "finished_at", "has_effects"),
            *("idempotency_key", "key_digest", "duplicate_of"),
            named=True,
        )
        by_task = defaultdict(list)
        for row in rows[: self.sample]:
            by_task[row.task].append(row)
        return by_task

    def history_of(self, definition: Definition) -> list[Any]:
        return [row for name in definition.names for row in self.history.get(name, ())]


def duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
