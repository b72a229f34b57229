from datetime import timedelta

import pytest
from django.utils import timezone

from django_deadletter.maintenance import alerter
from django_deadletter.models import Watch
from django_deadletter.monitoring.alerts.detectors import DETECTORS
from django_deadletter.signals import alert_raised


@pytest.fixture
def connect():
    connected = []

    def add(signal, receiver):
        signal.connect(receiver)
        connected.append((signal, receiver))

    yield add
    for signal, receiver in connected:
        signal.disconnect(receiver)


@pytest.fixture
def new_alerts(connect, monkeypatch):
    """A function that runs every detector once, and returns the alerts that were sent."""
    # On a busy machine, a pass would run out of time in the middle of a flood.
    monkeypatch.setattr(alerter, "LAST_PASS_SECONDS", 150)
    heard = []
    connect(alert_raised, lambda alert, **kwargs: heard.append(alert))

    def run(quiet_is_over=False):
        if quiet_is_over:
            Watch.objects.update(quiet_until=timezone.now() - timedelta(seconds=1))
        heard.clear()
        alerter.run_once()
        assert {alert.kind for alert in heard} <= {
            kind for each in DETECTORS for kind in each.kinds
        }
        return list(heard)

    return run
