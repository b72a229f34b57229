"""Run jobs through the real engine in the test's own process, without a supervisor."""

from datetime import timedelta

from django.db.models.functions import Now

from django_deadletter.execution.run import Host, Run
from django_deadletter.models import Job
from django_deadletter.store import claims, outcomes


def claim(limit=1, worker="inline"):
    return claims.take(worker, (), limit, range(100))[0]


def execute(claimed):
    return Run(claimed, Host()).execute()


def run(claimed):
    attempt = Run(claimed, Host())
    outcome = attempt.execute()
    outcomes.record([] if outcome.is_recorded else [outcome])
    attempt.announce(outcome)
    return outcome


def run_once():
    """One attempt of every job that is due."""
    claims.promote()
    return [run(claimed) for claimed in claim(1000)]


def drain():
    """Run jobs until none is left, skipping the waits between attempts."""
    for _ in range(100):
        skip_waits()
        run_once()
        if not Job.objects.filter(state__in=["queued", "scheduled"]).exists():
            return
    raise AssertionError("The jobs never end.")


def skip_waits():
    Job.objects.filter(state="scheduled").update(run_at=Now() - timedelta(seconds=1))
