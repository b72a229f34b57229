"""Runs the site and a worker side by side, for `manage.py rundev`."""

import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from . import prctl
from .reload import Watcher

_POLL_SECONDS = 0.5


class Program:
    """One of the two programs, through its restarts."""

    def __init__(self, name: str, command: Sequence[str], stdin: int | None = None) -> None:
        self.name, self._command, self._stdin = name, command, stdin
        self.start()

    def start(self) -> None:
        # Whether code has changed since it started, and whether it has ended for broken code.
        self.is_stale = self.awaits_mending = False
        self._is_stopping = False
        # It stays in this process group, where it can read the terminal and gets Ctrl-C.
        self.process = subprocess.Popen(self._command, stdin=self._stdin, preexec_fn=_end_with_us)

    def stop(self, *, hurry: bool = False) -> None:
        """Ask it to stop. A worker that is asked twice does not wait for its running jobs."""
        if hurry or not self._is_stopping:
            self._is_stopping = True
            self.process.terminate()


class Development:
    """
    Keeps both programs running until a signal comes, or until one ends for good.

    A program that ends while the project cannot be loaded starts again when code changes.
    """

    def __init__(self, check: Sequence[str], reloads: bool, say: Callable[[str], None]) -> None:
        self._check, self._reloads, self._say = check, reloads, say
        self._programs: list[Program] = []
        self._is_stopping = False
        self._watcher = Watcher(lambda: None)
        self._files = dict(self._watcher.snapshot_files())

    def run(self, site: Sequence[str], worker: Sequence[str]) -> Program | None:
        """Return the program that ended for good, if one did. Both have stopped by then."""
        with ExitStack() as stack:
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            stack.callback(self._stop_and_wait)
            self._programs.append(Program("site", site))
            # Only the site reads the terminal, so that a debugger in a view gets every key.
            self._worker = Program("worker", worker, subprocess.DEVNULL)
            self._programs.append(self._worker)
            while not self._is_stopping:
                time.sleep(_POLL_SECONDS)
                self._look_for_changes()
                for program in self._programs:
                    if not self._keep_going(program) and not self._is_stopping:
                        return program
        return None

    def _look_for_changes(self) -> None:
        """Have the worker drain if code has changed. The site has a reloader of its own."""
        if not self._reloads:
            return
        before, self._files = self._files, dict(self._watcher.snapshot_files())
        if before != self._files:
            self._say("Code changed, so the worker restarts.")
            self._worker.stop()
            for program in self._programs:
                program.is_stale = True

    def _keep_going(self, program: Program) -> bool:
        """Start a program again if it has ended and that may help. Return False if it cannot."""
        if (status := program.process.poll()) is None or self._is_stopping:
            return True
        if not program.is_stale and not program.awaits_mending:
            if status > 0 and self._reloads and self._is_broken():
                program.awaits_mending = True
                self._say(f"The {program.name} starts again when you have mended that.")
            self._look_for_changes()  # It may have been mended before the check.
        if program.is_stale and not self._is_stopping:
            program.start()
            return True
        return program.awaits_mending

    def _is_broken(self) -> bool:
        checked = subprocess.run(self._check, stdin=subprocess.DEVNULL, capture_output=True)
        return checked.returncode > 0

    def _on_signal(self, *args: object) -> None:
        hurry, self._is_stopping = self._is_stopping, True
        for program in self._programs:
            program.stop(hurry=hurry)

    def _stop_and_wait(self) -> None:
        for program in self._programs:
            program.stop()
        for program in self._programs:
            program.process.wait()


def _end_with_us() -> None:
    prctl.end_with_parent(signal.SIGTERM)
