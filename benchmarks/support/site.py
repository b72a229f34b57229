"""The benchmark's Django project, set up for one queue, and the processes started in it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Self

from .databases import Database

ROOT = Path(__file__).parents[2]
Process = subprocess.Popen[bytes]


class Site:
    """Use as a context manager. Leaving it kills what still runs, and shows the log on an error."""

    def __init__(self, peer: ModuleType, database: Database) -> None:
        self.database = database
        self.processes: list[Process] = []
        self._folder = tempfile.TemporaryDirectory()
        self.log = Path(self._folder.name, "log")
        self.marks = Path(self._folder.name, "marks")
        self.marks.touch()
        settings = {
            **peer.SETTINGS,
            "INSTALLED_APPS": ["benchmarks.app", *peer.SETTINGS.get("INSTALLED_APPS", [])],
            "DATABASES": {"default": {**database, **peer.CONNECTION}},
            "MARKS": str(self.marks),
        }
        self._environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "benchmarks.app.settings",
            "BENCHMARK_SETTINGS": json.dumps(settings),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for process in list(self.processes):
            self.kill(process)
        if error_type and self.log.exists():
            print(self.log.read_text()[-5000:], file=sys.stderr)
        self._folder.cleanup()

    def start(self, *command: str) -> Process:
        with self.log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def manage(self, *arguments: str) -> Process:
        return self.start(sys.executable, "-m", "django", *arguments)

    def call(self, function: Callable[..., object], *arguments: str | int) -> Process:
        """Call it in a process of its own, which has this site's settings."""
        module = function.__module__
        code = f"import django; django.setup(); import {module}; {module}.{function.__name__}"
        return self.start(sys.executable, "-c", f"{code}(*{arguments!r})")

    def migrate(self) -> None:
        self.finish(self.manage("migrate", "--run-syncdb", "--verbosity", "0"))

    def finish(self, process: Process) -> None:
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, process.args)
        self.processes.remove(process)

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if any(process.poll() is not None for process in self.processes):
                raise RuntimeError("A worker exited.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"Still waiting after {timeout:.0f} s.")
            time.sleep(0.5)

    def stop(self) -> None:
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.wait(60)

    def kill(self, process: Process) -> None:
        """SIGKILL its whole tree. Its process group is not enough: children may have left it."""
        if process.poll() is None:
            for pid in tree(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()
        self.processes.remove(process)


def tree(root: int) -> list[int]:
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = [tuple(map(int, line.split())) for line in table.splitlines()]
    pids = [root]
    for parent in pids:
        pids += [pid for pid, ppid in pairs if ppid == parent]
    return pids
