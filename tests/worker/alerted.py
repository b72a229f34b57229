"""An app whose receivers leave marks, and a mail server that never answers."""

import os
import threading

from django.apps import AppConfig
from django.core.mail.backends.base import BaseEmailBackend

from django_deadletter.signals import alert_raised, job_dead
from tests.worker.eavesdropping import mark


def on_death(dead_letter, **kwargs):
    mark("deaths", category=dead_letter.category)


def on_alert(alert, **kwargs):
    mark("alerts", kind=alert.kind)


class Hangs(BaseEmailBackend):
    def send_messages(self, messages):
        mark("mail", pid=os.getpid())
        threading.Event().wait()


def hang(step):
    """Make a job service or a detector hang on every pass, and have that noticed soon."""
    from django_deadletter.core.timings import timings
    from django_deadletter.maintenance.alerter import AlertRaiser
    from django_deadletter.maintenance.reaper import Reaper
    from django_deadletter.worker import children

    def hanging(run):
        return lambda self: threading.Event().wait() if self.name == step else run(self)

    timings().maintenance_timeout = 0.5
    children._RESPAWN_SECONDS = 0
    for service in Reaper, AlertRaiser:
        service.run = hanging(service.run)


class Alerted(AppConfig):
    name = __name__
    path = os.path.dirname(__file__)

    def ready(self):
        from django_deadletter.maintenance import loading
        from django_deadletter.monitoring.alerts import delivery
        from tests.testapp import tasks  # noqa: F401  (in good time, however short the wait)

        loading.HANGS_AFTER = float(os.environ.get("TEST_HANGS_AFTER", loading.HANGS_AFTER))
        delivery.TRY_SECONDS = float(os.environ.get("TEST_TRY_SECONDS", delivery.TRY_SECONDS))
        if step := os.environ.get("TEST_HUNG_STEP"):
            hang(step)
        job_dead.connect(on_death)
        alert_raised.connect(on_alert)
