"""Whether the jobs that may still run fit the code that is running the doctor."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from django.db.models import Count, Max, Min, QuerySet

from ...errors import UnknownTask
from ...execution.dry_run import rolled_back
from ...models import DeadLetter, Job
from ...models.deadletter import UNCLOSED
from ...models.job import TERMINAL
from ...payloads.arguments import Arguments
from ...payloads.envelopes import Envelope
from ...policy.definitions import Definition, load_definition
from .context import BATCH, Finding, Visit, describe

_FIXES = {
    "task_missing": "Bring the task back, or list this name in the aliases of its successor.",
    "payload_too_new": "Deploy code that has this version of the task.",
    "cannot_decrypt": "Put the old key in SECRET_KEY_FALLBACKS or ENCRYPTION_KEYS.",
    "payload_misfit": "Accept the old arguments, or raise the task's version and give it an "
    "upgrade function that converts them.",
}


def misfits(visit: Visit) -> Iterator[Finding]:
    ours = Job.objects.filter(is_brokered=False)
    # One state at a time, because each has an index of its own.
    unfinished = [ours.filter(state=state) for state in Job.State.values if state not in TERMINAL]
    letters = DeadLetter.objects.filter(state__in=UNCLOSED).values("job_id")
    for (task, code), (ids, why) in _check(visit, unfinished).items():
        problem = f"Unfinished jobs cannot run with this code: {_some(ids)}. {why}"
        yield Finding("error", code, task, problem, _FIXES[code])
    dead = Job.objects.filter(pk__in=letters, state=Job.State.DEAD)
    for (task, code), (ids, why) in _check(visit, [dead]).items():
        problem = f"Dead jobs cannot be replayed with this code: {_some(ids)}. {why}"
        yield Finding("warning", code, task, problem, f"{_FIXES[code]} Or dismiss them.")


def _check(visit: Visit, sets: list[QuerySet[Job]]) -> dict[tuple[str, str], tuple[list[int], str]]:
    """By task and kind of misfit: the jobs, and what is wrong with the first."""
    found: dict[tuple[str, str], tuple[list[int], str]] = {}
    by_task = defaultdict(list)
    for jobs in sets:
        for pk, task in _sample(visit, jobs).items():
            by_task[task].append(pk)
    for task, ids in by_task.items():
        visit.checked += len(ids)
        try:
            definition = load_definition(task)
        except UnknownTask as error:
            found[task, "task_missing"] = sorted(ids), describe(error.__cause__ or error)
            continue
        for job in _load(sorted(ids)):
            if misfit := _misfit(definition, job):
                found.setdefault((task, misfit[0]), ([], misfit[1]))[0].append(job.pk)
    return found


def _sample(visit: Visit, jobs: QuerySet[Job]) -> dict[int, str]:
    """Ids and tasks. However many there are, it has each version's oldest and newest job."""
    sample = dict(jobs.values_list("pk", "task")[: visit.sample])
    if len(sample) < visit.sample:
        visit.stored += len(sample)
        return sample
    kinds = jobs.values_list("task", "version").annotate(Count("pk"), Min("pk"), Max("pk"))
    for task, _, count, oldest, newest in kinds:
        visit.stored += count
        sample[oldest] = sample[newest] = task
    return sample


def _load(ids: list[int]) -> Iterator[Any]:
    # A job that has ended meanwhile no longer matters, and has lost its secrets.
    jobs = Job.objects.exclude(state__in=set(TERMINAL) - {"dead"}).order_by("pk")
    rows = jobs.values_list("pk", "version", "payload", "secrets", "envelope", named=True)
    for start in range(0, len(ids), BATCH):
        yield from rows.filter(pk__in=ids[start : start + BATCH])


def _misfit(definition: Definition, job: Any) -> tuple[str, str] | None:
    try:
        if job.envelope:
            Envelope.load(job.envelope)
        # An upgrade is the project's code, and might write.
        with rolled_back() if job.version < definition.policy.version else nullcontext():
            definition.prepare(Arguments.load(job.payload, job.secrets), job.version)
    except Exception as error:
        reason = error.reason if isinstance(error, UnknownTask) else ""
        redactor = definition.redactor(Arguments.load_what_can_be(job.payload, job.secrets))
        return reason if reason in _FIXES else "payload_misfit", describe(error, redactor)
    return None


def _some(ids: list[int]) -> str:
    more = f" and {len(ids) - 3:,} more of those checked" if len(ids) > 3 else ""
    return ", ".join(f"#{pk}" for pk in ids[:3]) + more
