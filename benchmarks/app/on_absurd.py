"""The protected job, for django-absurd."""

from django.tasks import task
from django_absurd import get_absurd_context

from . import work


@task
def protected(kind: str, number: int) -> None:
    work.perform(kind, number)
    context = get_absurd_context()
    context.step("charge", lambda: work.step(number, 0))
    context.step("receipt", lambda: work.step(number, 1))
