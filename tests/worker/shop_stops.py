"""Middleware that holds the first attempt of `pay_order` at TEST_STOP_AT, to be killed there."""

import os
from contextlib import contextmanager
from unittest import mock

from shop import tasks

from django_deadletter import current_job, effect
from tests.testapp.worker_tasks import hold


def stop_if_at(point):
    if point == os.environ["TEST_STOP_AT"] and current_job().attempt == 1:
        hold("stopped")


def effect_with_stops(name, fn, **options):
    def request(key):
        stop_if_at(f"{name} not yet sent")
        answer = fn(key)
        stop_if_at(f"{name} not yet recorded")
        return answer

    stop_if_at(f"before {name}")
    result = effect(name, request, **options)
    stop_if_at(f"after {name}")
    return result


class Stops:
    @contextmanager
    def wrap(self, job):
        with mock.patch.object(tasks, "effect", effect_with_stops):
            yield
