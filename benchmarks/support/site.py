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
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from tests.support.processes import tree

from .databases import Database

ROOT = Path(__file__).parents[2]
Process = subprocess.Popen[bytes]


class Site:
    """Use as a context manager. Leaving it kills what still runs, and shows the log on an error."""

    def __init__(self, peer: ModuleType, database: Database, python: str = sys.executable) -> None:
        self.python = python
        # Where its processes import their code from.
        self.root = ROOT
        self.database = database
        self.processes: list[Process] = []
        self._folder = tempfile.TemporaryDirectory()
        self.log = Path(self._folder.name, "log")
        self.marks = Path(self._folder.name, "marks")
        self.marks.touch()
        self.steps = Path(self._folder.name, "steps")
        self.steps.touch()
        # Each process gets them as they are when it starts.
        self.settings = {
            **peer.SETTINGS,
            "INSTALLED_APPS": ["benchmarks.app", *peer.SETTINGS.get("INSTALLED_APPS", [])],
            "DATABASES": {"default": {**database, **peer.CONNECTION}},
            "MARKS": str(self.marks),
            "STEPS": str(self.steps),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.stop()
        if error_type and self.log.exists():
            print(self.log.read_text()[-5000:], file=sys.stderr)
        self._folder.cleanup()

    def start(self, *command: str) -> Process:
        with self.log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=self.root,
                env={
                    **os.environ,
                    "PYTHONPATH": str(self.root),
                    # Or ours alone, which pip has not compiled, might be compiled at each start.
                    "PYTHONDONTWRITEBYTECODE": "",
                    "DJANGO_SETTINGS_MODULE": "benchmarks.app.settings",
                    "BENCHMARK_SETTINGS": json.dumps(self.settings),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def manage(self, *arguments: str) -> Process:
        return self.start(self.python, "-m", "django", *arguments)

    def call(self, function: Callable[..., object], *arguments: object) -> Process:
        """Call it in a process of its own, which has this site's settings."""
        module = function.__module__
        code = f"import django; django.setup(); import {module}; {module}.{function.__name__}"
        return self.start(self.python, "-c", f"{code}(*{arguments!r})")

    def ask(self, function: Callable[..., object], *arguments: object) -> Any:
        """Call it like `call`, wait, and return its value, which travels as JSON."""
        answer = self.log.with_name("answer")
        self.finish(
            self.call(_answer, str(answer), function.__module__, function.__name__, *arguments)
        )
        return json.loads(answer.read_text())

    def migrate(self) -> None:
        self.finish(self.manage("migrate", "--run-syncdb", "--verbosity", "0"))

    def finish(self, process: Process) -> None:
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, process.args)
        self.processes.remove(process)

    def wait_until(
        self, condition: Callable[[], bool], timeout: float, pause: float = 0.05
    ) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if any(process.poll() is not None for process in self.processes):
                raise RuntimeError("A worker exited.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"Still waiting after {timeout:.0f} s.")
            time.sleep(pause)

    def memory(self) -> float:
        """MiB of PSS in the process trees that run in the site's Python. It needs Linux."""
        kib = 0
        for process in self.processes:
            for pid in tree(process.pid) if process.args[0] == self.python else []:
                with suppress(FileNotFoundError, ProcessLookupError):
                    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
                    kib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        if not kib:
            raise RuntimeError("No PSS could be read from /proc.")
        return kib / 1024

    def stop(self) -> None:
        for process in self.processes[::-1]:
            self.kill(process)

    def kill(self, process: Process) -> None:
        """SIGKILL its whole tree. Its process group is not enough: children may have left it."""
        if process.poll() is None:
            for pid in tree(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()
        self.processes.remove(process)


def _answer(path: str, module: str, function: str, *arguments: object) -> None:
    Path(path).write_text(json.dumps(getattr(import_module(module), function)(*arguments)))
