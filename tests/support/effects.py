"""A provider with scripted answers, and jobs that call it."""

from django_deadletter import console
from django_deadletter.models import Job
from django_deadletter.testing import run_jobs
from tests.testapp import tasks


class Provider:
    """Answers each call with the next of `answers`, and remembers the keys."""

    def __init__(self, *answers):
        self.answers, self.keys = list(answers), []

    def __call__(self, key):
        self.keys.append(key)
        if isinstance(answer := self.answers.pop(0), BaseException):
            raise answer
        return answer


def run(handler, declared=tasks.scripted, **arguments):
    """One job whose every attempt calls `handler`."""
    tasks.script[:] = [handler] * 20
    return ended(declared.enqueue(order_id=7, **arguments))


def ended(result):
    run_jobs()
    return Job.objects.get(pk=result.id)


def verdict(job, user):
    """Its dead letter's cause, or "ready"."""
    (found,) = console.preview([job.dead_letter.pk], user=user)._plan.verdicts
    return found.cause or "ready"


def replayed(job, user, **options):
    preview = console.preview([job.dead_letter.pk], user=user)
    console.replay(preview, user=user, reason="it is mended", **options)
    run_jobs()
    return Job.objects.get(pk=job.pk)
