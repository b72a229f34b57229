"""Dead letters from jobs that really failed, and people to deal with them."""

import html
import re

from django.contrib.auth.models import Group, Permission, User
from django.urls import reverse

from django_deadletter import enqueue_many, errors
from django_deadletter.execution.run import Host, Run
from django_deadletter.models import DeadLetter
from django_deadletter.services.replay import starting
from django_deadletter.store import outcomes
from tests.support import inline
from tests.testapp import tasks


def dead(*args, task=tasks.scripted, error=None, **kwargs):
    """One dead letter. Unless `error` is given, it is one that may be replayed as it is."""
    tasks.script[:] = [error or outage()]
    job_id = task.enqueue(*args, **kwargs).id
    inline.run_once()
    return DeadLetter.objects.get(job=job_id)


def many_dead(count):
    tasks.script[:] = [outage() for _ in range(count)]
    enqueue_many(tasks.scripted, [{}] * count)
    outcomes.record([Run(claim, Host()).execute() for claim in inline.claim(count)])


def outage():
    # Retryable, yet dead after one attempt, because the wait is longer than the retry window.
    return errors.Transient("the provider is down", retry_after=10**6)


def person(name="operator", group="operators", permissions=()):
    user = User.objects.create_user(name, password="password", is_staff=True)
    if group:
        user.groups.add(Group.objects.get(name=f"Dead letter {group}"))
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    return user


def preview(*letters):
    """Of these dead letters, or of all."""
    chosen = DeadLetter.objects.all()
    return starting.preview(chosen.filter(pk__in=[x.pk for x in letters]) if letters else chosen)


def replay(user, *letters, **options):
    options = {"reason": "the provider is back", "now": True, **options}
    return starting.replay(preview(*letters).selection, user=user, **options)


def states(model):
    return list(model.objects.order_by("pk").values_list("state", flat=True))


def url(name, *args):
    return reverse(f"admin:django_deadletter_{name}", args=args)


def for_all(action):
    """The address of a bulk action on all open dead letters."""
    return url(f"deadletter_{action}") + "?scope=list"


def selection_in(response):
    return re.search(r'name="selection" value="([^"]*)"', response.text)[1]


def hidden_in(response):
    fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', response.text)
    return {name: html.unescape(value) for name, value in fields}
