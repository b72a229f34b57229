"""Dead letters whose effects really were left in doubt, and a supervisor's answers."""

from django_deadletter import effect
from django_deadletter.models import DeadLetter
from django_deadletter.services.settle import effects_in_doubt
from tests.support import inline
from tests.testapp import tasks


def time_out(key):
    raise TimeoutError("no answer")


def run(handler, *args, task=tasks.scripted, **kwargs):
    """One attempt of a new job. Returns its dead letter, if it has one."""
    tasks.script[:] = [handler]
    job_id = task.enqueue(*args, **kwargs).id
    inline.run_once()
    return DeadLetter.objects.filter(job=job_id).first()


def in_doubt(*args, name="charge", **kwargs):
    return run(lambda *_: effect(name, time_out), *args, **kwargs)


def offered(name="charge"):
    found = effects_in_doubt.preview(DeadLetter.objects.all())
    return next(doubt.plan.selection for doubt in found if doubt.name == name)


def settle(user, chosen=None, name="charge", **options):
    options = {"happened": True, "reason": "asked the provider", **options}
    return effects_in_doubt.settle(chosen or offered(name), name, user=user, **options)
