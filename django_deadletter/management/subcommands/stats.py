"""Count each queue's jobs and dead letters, and say how long the oldest have waited."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from datetime import timedelta

from ...core.figures import duration
from ...models import Job
from ...monitoring.metrics import snapshot
from ...store import counters
from . import Report
from ._terminal import table

_COUNTERS = ("attempts", "skipped", "dead_letters", "reaped", "replay_outcomes")


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: this subcommand takes only the shared options."""


def run(options: Namespace) -> Report:
    taken = snapshot.take()
    queues = taken.queues.items()
    jobs = table(["queue", *Job.State.values], ([name, *q.jobs.values()] for name, q in queues))
    waits = table(
        ["queue", "workers", "oldest queued", "oldest running", "late by", ""],
        (
            [
                name,
                queue.workers,
                *map(
                    _span, [*map(queue.oldest_job_age.get, ["queued", "running"]), queue.lateness]
                ),
                "STALLED" if queue.stalled else " ",
            ]
            for name, queue in queues
        ),
    )
    letters = table(
        ["queue", "open dead letters", "oldest", "effects in doubt"],
        ([n, q.open_dead_letters, _span(q.oldest_open_age), q.effects_in_doubt] for n, q in queues),
    )
    data = {
        "queues": {name: asdict(queue) for name, queue in queues},
        "replays": taken.replays,
        "services": {s.name: {"running": s.running, "waiting": s.waiting} for s in taken.services},
        **{name: _rows(taken.counts, name) for name in _COUNTERS},
    }
    lines = [*jobs, "", *waits, "", *letters]
    if rows := [[service.name, service.running, service.waiting] for service in taken.services]:
        lines += ["", *table(["service", "running", "waiting"], rows)]
    return Report(data, lines)


def _span(seconds: float | None) -> str:
    return duration(timedelta(seconds=seconds)) if seconds else ""


def _rows(counts: counters.Counts, name: str) -> list[dict[str, object]]:
    return [
        {**dict(zip(counters.LABELS[name], series, strict=True)), "count": int(count)}
        for series, count in sorted(counters.of(counts, name).items())
    ]
