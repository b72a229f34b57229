"""The job, for the queues that are django.tasks backends."""

from django.tasks import task

from . import work


@task
def perform(kind: str, number: int) -> None:
    work.perform(kind, number)


@task
def backlog() -> None:
    """OVERRIDES gives it a key or a limit. Its first job dies, which stops an ordering key."""
    raise LookupError
