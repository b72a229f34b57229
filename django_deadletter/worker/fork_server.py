"""
The process that forks the worker's children, and kills them all if the supervisor dies.

It is made before the supervisor has a thread or a connection, so children inherit none. It has its
own session, so it outlives the supervisor however that dies.
"""

import atexit
import gc
import io
import logging
import os
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from glob import glob
from logging.handlers import QueueListener
from typing import NoReturn

from ..core.processes import readable
from . import log_listeners, prctl
from .slot_table import DUMP_STACK

# A message is a child's number, then a command (an entry point's index, _KILL or _DUMP) on the way
# to the server, or an exit code on the way back.
_MESSAGE = struct.Struct("qq")
_KILL, _DUMP = -1, -2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# What a new child runs, with the file descriptors that the supervisor sends it.
EntryPoint = Callable[[Sequence[int]], None]


class ForkServer:
    """Starts the fork server, and is the supervisor's connection to it."""

    def __init__(self, entry_points: Sequence[EntryPoint]) -> None:
        self._entry_points = entry_points
        self._socket, theirs = socket.socketpair()
        listeners = log_listeners.running()
        # The garbage collector would otherwise write to, and so copy, every shared page.
        gc.freeze()
        self.pid = _fork()
        if not self.pid:
            self._socket.close()
            _exit_after(lambda: _ForkServerProcess(theirs, entry_points, listeners).serve())
        theirs.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def spawn(self, child: int, entry_point: EntryPoint, fds: Sequence[int]) -> None:
        socket.send_fds(
            self._socket, [_MESSAGE.pack(child, self._entry_points.index(entry_point))], fds
        )

    def dump_stack(self, child: int) -> None:
        self._socket.sendall(_MESSAGE.pack(child, _DUMP))

    def kill(self, child: int) -> None:
        self._socket.sendall(_MESSAGE.pack(child, _KILL))

    def next_exit(self) -> tuple[int, int]:
        """Return an ended child's number and exit code, which is minus the signal if killed."""
        if not (data := self._socket.recv(_MESSAGE.size, socket.MSG_WAITALL)):
            raise ChildProcessError("The worker's fork server has died.")
        return _MESSAGE.unpack(data)

    def close(self) -> None:
        self._socket.close()
        os.waitpid(self.pid, 0)


class _ForkServerProcess:
    """The loop inside the fork server."""

    def __init__(
        self,
        control: socket.socket,
        entry_points: Sequence[EntryPoint],
        listeners: list[QueueListener],
    ) -> None:
        self._listeners = listeners
        self._control = control
        self._entry_points = entry_points
        self._pids: dict[int, int] = {}
        self._woken, self._wake = os.pipe()

    def serve(self) -> None:
        os.setsid()
        # Adopt handlers' orphans, which in a container would fall to the supervisor as process 1.
        prctl.adopt_orphans()
        atexit._clear()
        # A service manager signals the whole tree, but only the supervisor decides when jobs stop.
        # SIG_IGN would not do, because programs that a handler starts would inherit it.
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            signal.signal(number, lambda *args: None)
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake)
        try:
            with suppress(ConnectionError):
                while self._serve_next():
                    pass
        finally:
            for pid in self._pids.values():
                _kill_tree(pid)
            for pid in self._pids.values():
                os.waitpid(pid, 0)

    def _serve_next(self) -> bool:
        ready = readable([self._control.fileno(), self._woken], 60)
        if self._woken in ready:
            os.read(self._woken, 4096)
            self._report_exits()
        if self._control.fileno() in ready:
            data, fds, _, _ = socket.recv_fds(self._control, _MESSAGE.size, 8)
            if not data:
                return False
            child, command = _MESSAGE.unpack(data)
            if command >= 0:
                self._spawn(child, self._entry_points[command], fds)
            elif child in self._pids and command == _KILL:
                _kill_tree(self._pids[child])
            elif child in self._pids:
                os.kill(self._pids[child], DUMP_STACK)
        return True

    def _spawn(self, child: int, entry_point: EntryPoint, fds: list[int]) -> None:
        parent = os.getpid()
        try:
            if pid := _fork():
                self._pids[child] = pid
        except OSError as error:  # Out of processes or memory. The supervisor asks again.
            print(f"A child could not be started: {error}", file=sys.stderr)
            self._control.sendall(_MESSAGE.pack(child, 1))
            pid = -1
        if pid:
            for fd in fds:
                os.close(fd)
            return

        def run_child() -> None:
            os.setsid()
            prctl.end_with_parent(signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.register_at_fork(after_in_child=_obey_stop_signals)
            self._control.close()
            os.close(self._woken)
            os.close(self._wake)
            for fd in fds:
                os.set_inheritable(fd, False)
            if os.getppid() == parent:
                if isinstance(sys.stdout, io.TextIOWrapper):
                    sys.stdout.reconfigure(line_buffering=True)
                log_listeners.restart(self._listeners)
                entry_point(fds)
                # Do what an interpreter does as it exits, because `os._exit` skips that.
                threading._shutdown()  # type: ignore[attr-defined]
                atexit._run_exitfuncs()
                logging.shutdown()

        _exit_after(run_child)

    def _report_exits(self) -> None:
        children = {pid: child for child, pid in self._pids.items()}
        with suppress(ChildProcessError):  # No child is left.
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if (child := children.get(pid)) is not None:
                    del self._pids[child]
                    if code := os.waitstatus_to_exitcode(status):
                        _kill(-pid)
                    self._control.sendall(_MESSAGE.pack(child, code))


def _obey_stop_signals() -> None:
    """Let SIGTERM end a process that a handler forks, as `multiprocessing` expects."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()


def _fork() -> int:
    _flush()
    return os.fork()


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Call `work` and exit. A forked process must never return into the code that forked it."""
    code = 1
    try:
        work()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def _kill_tree(root: int) -> None:
    """Kill a process's group and, where /proc shows them, descendants that have left the group."""
    children: dict[int, list[int]] = {}
    for path in glob("/proc/[0-9]*/stat"):
        with suppress(OSError, IndexError), open(path, "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.split("/")[2]))
    tree = [root]
    for pid in tree:
        tree += children.pop(pid, [])
    for pid in [-root, *tree]:
        _kill(pid)
