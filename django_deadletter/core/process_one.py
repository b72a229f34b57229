"""Stopping a worker that is a container's process 1, before it has its own signal handlers."""

import os
import signal
import threading


def exit_on_sigterm() -> None:
    """Make SIGTERM end process 1. The kernel drops a signal for which that has no handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if os.getpid() == 1 and is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        # No job is held yet, and a module that is being imported could swallow a SystemExit.
        signal.signal(signal.SIGTERM, lambda *args: os._exit(0))
