"""The state of each outside system in the SERVICES setting."""

from collections import Counter
from typing import NamedTuple

from django.db.models import Count, QuerySet

from ..core.conf import Service, config
from ..core.records import limits_of
from ..models import Job
from ..store.status import gauges


class ServiceStats(NamedTuple):
    name: str
    limits: Service
    # Its jobs that are running, and those that are due and have not started.
    running: int
    waiting: int


def stats(jobs: QuerySet[Job]) -> list[ServiceStats]:
    """Count these jobs for each service. A job counts for all that it uses."""
    if not (services := config().SERVICES):
        return []
    running = _by_service(jobs, Job.State.RUNNING)
    waiting = _by_service(jobs, Job.State.QUEUED) + _by_service(jobs, Job.State.BLOCKED)
    return [
        ServiceStats(name, services[name], running[name], waiting[name])
        for name in sorted(services)
    ]


def _by_service(jobs: QuerySet[Job], state: str) -> Counter[str]:
    counts = Counter[str]()
    limited = gauges.in_unfinished_state(jobs, state).filter(limits__gt="")
    for limits, count in limited.values_list("limits").annotate(Count("pk")):
        counts.update(dict.fromkeys(limits_of(limits).services, count))
    return counts
