"""Findings about stored jobs that cannot run with the present code."""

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
from ...payloads.redaction import Redactor
from ...policy.definitions import Definition, load_definition
from .context import BATCH, Context, Finding

_FIXES = {
    "task_missing": "Bring the task back, or list this name in the aliases of its successor.",
    "payload_too_new": "Deploy code that has this version of the task.",
    "cannot_decrypt": "Put the old key in SECRET_KEY_FALLBACKS or ENCRYPTION_KEYS.",
    "payload_misfit": "Accept the old arguments, or raise the task's version and give it an "
    "upgrade function that converts them.",
}


def incompatible_jobs(context: Context) -> Iterator[Finding]:
    ours = Job.objects.filter(is_brokered=False)
    # One state at a time, because each has an index of its own.
    unfinished = [ours.filter(state=state) for state in Job.State.values if state not in TERMINAL]
    letters = DeadLetter.objects.filter(state__in=UNCLOSED).values("job_id")
    for (task, code), (ids, why) in _check(context, unfinished).items():
        problem = f"Unfinished jobs cannot run with this code: {_list_ids(ids)}. {why}"
        yield Finding("error", code, task, problem, _FIXES[code])
    dead = Job.objects.filter(pk__in=letters, state=Job.State.DEAD)
    for (task, code), (ids, why) in _check(context, [dead]).items():
        problem = f"Dead jobs cannot be replayed with this code: {_list_ids(ids)}. {why}"
        yield Finding("warning", code, task, problem, f"{_FIXES[code]} Or dismiss them.")


def _check(
    context: Context, sets: list[QuerySet[Job]]
) -> dict[tuple[str, str], tuple[list[int], str]]:
    """Return, by task and finding code, the ids of the failing jobs and the first one's problem."""
    found: dict[tuple[str, str], tuple[list[int], str]] = {}
    by_task = defaultdict(list)
    for jobs in sets:
        for pk, task in _sample(context, jobs).items():
            by_task[task].append(pk)
    for task, ids in by_task.items():
        context.checked += len(ids)
        try:
            definition = load_definition(task)
        except UnknownTask as error:
            found[task, "task_missing"] = sorted(ids), Redactor().brief(error.__cause__ or error)
            continue
        for job in _load(sorted(ids)):
            if problem := _problem_of(definition, job):
                code, why = problem
                failing, _ = found.setdefault((task, code), ([], why))
                failing.append(job.pk)
    return found


def _sample(context: Context, jobs: QuerySet[Job]) -> dict[int, str]:
    """Return a sample's task names by job id. It has each version's oldest and newest job."""
    sample = dict(jobs.values_list("pk", "task")[: context.sample])
    if len(sample) < context.sample:
        context.stored += len(sample)
        return sample
    kinds = jobs.values_list("task", "version").annotate(Count("pk"), Min("pk"), Max("pk"))
    for task, _, count, oldest, newest in kinds:
        context.stored += count
        sample[oldest] = sample[newest] = task
    return sample


def _load(ids: list[int]) -> Iterator[Any]:
    # A job that has ended meanwhile no longer matters, and has lost its secrets.
    jobs = Job.objects.exclude(state__in=set(TERMINAL) - {"dead"}).order_by("pk")
    rows = jobs.values_list("pk", "version", "payload", "secrets", "envelope", named=True)
    for start in range(0, len(ids), BATCH):
        yield from rows.filter(pk__in=ids[start : start + BATCH])


def _problem_of(definition: Definition, job: Any) -> tuple[str, str] | None:
    """Return a finding code and an explanation if a job cannot run, or else None."""
    try:
        if job.envelope:
            Envelope.load(job.envelope)
        # An upgrade is the project's code, and might write.
        with rolled_back() if job.version < definition.policy.version else nullcontext():
            definition.prepare(Arguments.load(job.payload, job.secrets), job.version)
    except Exception as error:
        reason = error.reason if isinstance(error, UnknownTask) else ""
        redactor = definition.redactor(Arguments.load_what_can_be(job.payload, job.secrets))
        return reason if reason in _FIXES else "payload_misfit", redactor.brief(error)
    return None


def _list_ids(ids: list[int]) -> str:
    more = f" and {len(ids) - 3:,} more of those checked" if len(ids) > 3 else ""
    return ", ".join(f"#{pk}" for pk in ids[:3]) + more
