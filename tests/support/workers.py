"""Real `runworker` processes, and ways to wait for what they do."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from django.conf import settings as django_settings
from django.db import connection, transaction

from django_deadletter import models
from django_deadletter.models import Job
from tests.support import processes
from tests.testapp import tasks

ROOT = Path(__file__).parents[2]
# Short enough to wait for, long enough for a busy machine.
SHORT_LEASE = 3


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)
    return value


def enqueue_by_name(name):
    """A job for a task that only the worker has, or that nobody has."""
    with transaction.atomic():
        result = tasks.echo.enqueue()
        Job.objects.filter(pk=result.id).update(task=name)
    return result


def job_of(result):
    return Job.objects.get(pk=result.id)


def wait_for(result, state):
    """The job, once it is in this state. It fails at once if the job ends in another."""

    def arrived():
        job = job_of(result)
        assert job.state == state or not job.finished_at, f"{job.state}: {job.reason}"
        return job.state == state and job

    return wait_until(arrived)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Worker:
    def __init__(self, process, log_path):
        self.process = process
        self.log_path = log_path

    @property
    def log(self):
        return self.log_path.read_text()

    def tree(self):
        """The ids of the supervisor and all its descendants."""
        return processes.tree(self.process.pid)

    def signal_tree(self, number):
        for pid in self.tree():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait(self):
        return self.process.wait(90)

    def stop(self):
        self.process.terminate()
        assert self.wait() == 0, self.log


class Fleet:
    """Starts workers on the test's database. Handlers leave their marks in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def environment(self, *, lease=30, policy=None, deadletter=None, database=None, **settings):
        ours = {name: connection.settings_dict[name] for name in ("ENGINE", "NAME", "USER", "HOST")}
        settings = {
            "DATABASES": {
                "default": {**ours, "PORT": connection.settings_dict["PORT"], **(database or {})}
            },
            "DEADLETTER": {
                "LEASE": lease,
                "POLL_INTERVAL": 0.1,
                "POLICY": {"backoff": [0.05], "jitter": 0, **(policy or {})},
                **(deadletter or {}),
            },
            **settings,
        }
        return {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.support.worker_settings",
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "example_project", self.folder])),
            "PYTHONDONTWRITEBYTECODE": "",
            "TEST_DATABASE": "postgres" if django_settings.POSTGRES else "sqlite",
            "TEST_FOLDER": str(self.folder),
            "TEST_SETTINGS": json.dumps(settings),
        }

    def launch(self, *arguments, env=None, **settings):
        """Any management command. `settings` are those of `environment`."""
        log_path = self.folder / f"process-{len(self.started)}.log"
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "django", *map(str, arguments)],
                env={**self.environment(**settings), **(env or {})},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.started.append(Worker(process, log_path))
        return self.started[-1]

    def start(self, *arguments, **settings):
        return self.launch("runworker", *arguments, **settings)

    def burst(self, *arguments, **settings):
        worker = self.start("--burst", *arguments, **settings)
        assert worker.wait() == 0, worker.log
        return worker

    def marks(self, name):
        """What handlers have written with `mark(name)`, in order."""
        path = self.folder / f"{name}.marks"
        lines = path.read_text().splitlines() if path.exists() else []
        return [json.loads(line) for line in lines]

    def wait_for_marks(self, name, count=1):
        return wait_until(lambda: len(marks := self.marks(name)) >= count and marks)

    def wait_for_heartbeats(self, count):
        """Of the only worker."""
        beats = set()
        wait_until(
            lambda: beats.add(models.Worker.objects.get().heartbeat_at) or len(beats) > count
        )

    def release(self, name):
        """Let the handlers that wait in `hold(name)` go on."""
        (self.folder / f"{name}.released").touch()

    def close(self):
        for worker in self.started:
            if worker.process.poll() is None:
                worker.signal_tree(signal.SIGKILL)
                worker.wait()
            print(f"--- {worker.log_path.name}\n{worker.log[-5000:]}")
