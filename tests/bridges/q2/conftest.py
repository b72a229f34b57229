"""django-q2 and its bridge, installed for one test: here, and in the clusters that it starts."""

import queue
import threading
from importlib import import_module
from multiprocessing import Value

import pytest
from django.apps import apps
from django.contrib import admin
from django.core.checks.registry import registry
from django.db import connection

from django_deadletter.maintenance import outbox, services
from django_deadletter.policy import sources


class Q2:
    def __init__(self, workers, settings, monkeypatch):
        self.workers, self.settings, self._monkeypatch = workers, settings, monkeypatch
        self.options = {}

    def configure(self, **options):
        """django-q2 reads its settings once, so this process's are set by hand."""
        from django_q.conf import Conf

        self.options |= options
        for name, value in options.items():
            self._monkeypatch.setattr(Conf, name.upper(), value)

    def enqueue(self, function, *args, **kwargs):
        return import_module("django_q.tasks").async_task(function, *args, **kwargs)

    def start(self, command=("qcluster",), env=None, database=None, **more):
        return self.workers.launch(
            *command,
            env=env,
            database=database,
            INSTALLED_APPS=self.settings.INSTALLED_APPS,
            Q_CLUSTER=self.options | more,
            deadletter=getattr(self.settings, "DEADLETTER", {}),
        )

    def work(self):
        """One delivery of each message, by django-q2's own three loops in this process."""
        from django_q import cluster
        from django_q.models import OrmQ

        from django_deadletter.bridges.q2.cluster import WorkerQueue
        from django_deadletter.bridges.q2.unreadable import FilteringBroker

        broker, timer, once = cluster.get_broker(), Value("f", -1), threading.Event()
        tasks, results = queue.Queue(), queue.Queue()
        OrmQ.objects.update(lock="2000-01-01T00:00Z")
        once.set()
        cluster.pusher(tasks, once, FilteringBroker(broker))
        tasks.put("STOP")
        cluster.worker(WorkerQueue(tasks, broker, timer, None), results, timer, None)
        results.put("STOP")
        cluster.monitor(results, broker)


@pytest.fixture
def q2(workers, settings, monkeypatch):
    monkeypatch.setattr(sources, "registered", {})
    monkeypatch.setattr(outbox, "_senders", {})
    monkeypatch.setattr(services.reaper, "wait_for_heartbeats", lambda: None)
    monkeypatch.setattr(registry, "registered_checks", set(registry.registered_checks))
    monkeypatch.setenv("TEST_FOLDER", str(workers.folder))
    # Its own admin is kept off the site that the other tests use.
    import_module(settings.ROOT_URLCONF)
    settings.Q_CLUSTER = {"orm": "default", "timeout": 30}
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "django_q", "django_deadletter.bridges.q2"]
    models = [m for m in apps.get_app_config("django_q").get_models() if not m._meta.proxy]
    for model in apps.get_app_config("django_q").get_models():
        admin.site._registry.pop(model, None)
    with connection.schema_editor() as editor:
        for model in models:
            editor.create_model(model)
    made = Q2(workers, settings, monkeypatch)
    made.configure(orm="default", poll=0.02, bulk=100, workers=2, guard_cycle=0.125, retry=60)
    yield made
    for cluster in workers.started:
        if cluster.process.poll() is None:
            cluster.signal_tree(9)
            cluster.wait()
    with connection.schema_editor() as editor:
        for model in models:
            editor.delete_model(model)


@pytest.fixture
def q2_on_redis(redis_server, q2):
    q2.configure(orm=None, redis=redis_server.url)
    return q2
