"""The workers of a run, and a service manager that starts each one again when it ends."""

import re
import signal
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.workers import Worker


@dataclass
class Post:
    processes: int
    threads: int
    port: int
    skew_minutes: int = 0
    # Whether its next worker has the code from before the deploy.
    has_old_release: bool = False
    worker: Worker | None = None
    # A fault that lasts has it, so no other of those picks it.
    is_taken: bool = False


class Crew:
    def __init__(self, fleet, port, relay_port, **settings):
        self.posts = [
            Post(2, 1, port, has_old_release=True),
            Post(1, 4, port),
            Post(2, 2, relay_port),
        ]
        self._fleet = fleet
        self._settings = settings
        self._lock = threading.Lock()

    def tend(self):
        for post in self.posts:
            if post.worker is None or post.worker.process.poll() is not None:
                post.worker = self._fleet.start(
                    *("--processes", post.processes, "--threads", post.threads, "--grace", 1),
                    env={
                        "DJANGO_SETTINGS_MODULE": "tests.chaos.settings",
                        "CHAOS_OLD_RELEASE": "yes" if post.has_old_release else "",
                        "TEST_CLOCK_SKEW_MINUTES": str(post.skew_minutes or ""),
                    },
                    database={"PORT": post.port},
                    **self._settings,
                )

    @contextmanager
    def taking(self, posts):
        """Yields the first of these that is free, or None."""
        with self._lock:
            if post := next((post for post in posts if not post.is_taken), None):
                post.is_taken = True
        try:
            yield post
        finally:
            if post:
                post.is_taken = False

    def mishaps(self):
        """No fault that is dealt should make a worker fail, or log an error of its own."""
        return [
            {"log": worker.log_path.name, "exit": worker.process.returncode}
            for worker in self._fleet.started
            if worker.process.poll() not in (None, 0, -signal.SIGKILL) or "Traceback" in worker.log
        ]

    def count_in_logs(self, pattern):
        return sum(len(re.findall(pattern, worker.log)) for worker in self._fleet.started)

    def kill(self):
        for worker in self._fleet.started:
            if worker.process.poll() is None:
                worker.signal_tree(signal.SIGKILL)
                worker.wait()
