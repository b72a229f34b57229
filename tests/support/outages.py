"""A provider that can be down, and tasks that call it."""

from collections import Counter

from django_deadletter import effect, errors, task
from django_deadletter.models import Job

HOUR = 3600


class Outside:
    def __init__(self):
        self.reset()

    def reset(self):
        # What every call raises, what single jobs' calls raise, and the calls by job.
        self.error, self.broken, self.calls, self.done = None, {}, [], Counter()

    def call(self, n):
        self.calls.append(n)
        if error := self.broken.get(n, self.error):
            raise error()
        self.done[n] += 1


OUTSIDE = Outside()


def refused():
    return errors.Transient(reason="refused", performed=False)


def bad_gateway():
    return errors.Transient(reason="http_502")


@task
def sync(n: int = 0, tenant: str = ""):
    OUTSIDE.call(n)


@task
def notify(n: int = 0, tenant: str = ""):
    OUTSIDE.call(n)


@task
def charge(n: int = 0, repeat_within: float | None = None):
    effect("charge", lambda key: OUTSIDE.call(n), repeat_within=repeat_within)


def numbered(count, start=0, **more):
    return [{"n": n, **more} for n in range(start, start + count)]


def states():
    return Counter(Job.objects.values_list("state", flat=True))
