"""Findings from past jobs, live workers and open dead letters."""

from collections import Counter
from collections.abc import Iterator

from django.db.models import Count
from django.db.models.functions import Now

from ...models import DeadLetter, Job
from ...payloads.redaction import Redactor
from ...store import counters
from ...store.status import stalls
from .context import Context, Finding, duration

# Past this share of its time-out, a run that is a third slower than usual is killed.
_CLOSE = 0.75
# A double click or a repeated webhook makes a few duplicates, and that is what keys are for.
_MANY_DUPLICATES = 10


def tight_timeouts(context: Context) -> Iterator[Finding]:
    averages = _average_run_times()
    for definition in context.definitions:
        runs = sorted(
            job.finished_at.timestamp() - job.attempted_at.timestamp()
            for job in context.history_of(definition)
            if job.state == Job.State.SUCCEEDED and job.attempted_at
        )
        if runs:
            # The 95th percentile, so that one outlier among many is no finding.
            seconds = runs[-1 - len(runs) // 20]
            measured = f"Its slower runs take {duration(seconds)} (recent successes: {len(runs):,})"
        else:
            # A nightly task is soon crowded out of the sample, but never out of the counters.
            seconds = averages.get(definition.name, 0.0)
            measured = f"Its attempts have taken {duration(seconds)} on average"
        if seconds >= _CLOSE * (timeout := definition.policy.timeout):
            yield Finding(
                "warning",
                "timeout_tight",
                definition.name,
                f"{measured}, and it is killed after {duration(timeout)}.",
                f"Raise timeout to {duration(2 * seconds)} or more, or split the work.",
            )


def _average_run_times() -> dict[str, float]:
    sums, counts = counters.Counts(), counters.Counts()
    for series, amount in counters.totals().items():
        if series[0] == "run_seconds":
            (sums if series[2] == "sum" else counts)[series[:2]] += amount
    return {series[1]: sums[series] / count for series, count in counts.items()}


def skipping_keys(context: Context) -> Iterator[Finding]:
    for definition in context.definitions:
        skipped = [job for job in context.history_of(definition) if job.duplicate_of]
        for digest, count in Counter(job.key_digest for job in skipped).most_common(1):
            if count >= _MANY_DUPLICATES and definition.policy.idempotency_key:
                job = next(job for job in skipped if job.key_digest == digest)
                yield Finding(
                    "warning",
                    "key_keeps_skipping",
                    definition.name,
                    f"The key {Redactor().text(job.idempotency_key)!r} has skipped {count:,} "
                    f"recent jobs, because job {job.duplicate_of} had succeeded with it.",
                    "If they were meant to run, add what tells them apart, such as a date, to "
                    "idempotency_key. If not, find what keeps enqueueing them.",
                )


def unserved_queues(context: Context) -> Iterator[Finding]:
    alive = stalls.live_workers()
    if any(not worker.queues for worker in alive):
        return
    unserved = Job.objects.exclude(queue__in=[name for w in alive for name in w.queues]).filter(
        is_brokered=False
    )
    waiting: Counter[str] = Counter()
    # One state at a time, because each has an index of its own.
    for jobs in (
        unserved.filter(state=Job.State.QUEUED),
        unserved.filter(state=Job.State.RUNNING),
        unserved.filter(state=Job.State.SCHEDULED, run_at__lte=Now()),
        unserved.filter(state=Job.State.WAITING, run_at__lte=Now(), waits_for=None),
    ):
        waiting.update(dict(jobs.values_list("queue").annotate(Count("pk"))))
    for queue, count in waiting.items():
        # It is a warning, because an error would stop the deploy that brings the worker.
        yield Finding(
            "warning",
            "queue_without_worker",
            queue,
            f"No live worker serves this queue. Jobs that wait for one: {count:,}.",
            "Start `manage.py deadletter worker`, or add the queue to a worker's --queues.",
        )


def unowned_letters(context: Context) -> Iterator[Finding]:
    letters = DeadLetter.objects.filter(state=DeadLetter.State.OPEN, owner="")
    tasks = Counter(letters.values_list("task", flat=True)[: context.sample])
    least = "at least " if tasks.total() == context.sample else ""
    for task, count in tasks.items():
        yield Finding(
            "warning",
            "letters_without_owner",
            task,
            f"Nobody is named to look after its open dead letters ({least}{count:,}).",
            "Assign or close them in the admin. For later ones, give an owner to the task, or to "
            'all tasks in DEADLETTER["POLICY"].',
        )
