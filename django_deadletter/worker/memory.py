"""
The cap on a child's memory.

It is the kernel's limit on a process's data, so an allocation fails before the memory is taken.
Watching the child's size would come too late to save its container from the OOM killer.
"""

import re
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from threading import Thread

from ..core.conf import KIB, MIB, config

# What a child adds to the loaded project, mostly as the stacks of the engine's own threads.
_LEAST_ROOM_MIB = 48


def start_and_cap(threads: Sequence[Thread] = ()) -> None:
    """Start threads and apply CHILD_MAX_MEMORY_MIB. Their stacks, mostly unused, are extra."""
    mib = config().CHILD_MAX_MEMORY_MIB
    before = _allocated() if mib else 0
    for thread in threads:
        thread.start()
    if mib:
        cap = mib * MIB + _allocated() - before
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= soft < cap:  # A negative limit is none.
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def problem_with_cap() -> str | None:
    """Return why children that are forked from this process could not keep to the cap."""
    if not (mib := config().CHILD_MAX_MEMORY_MIB):
        return None
    if sys.platform != "linux":
        return "CHILD_MAX_MEMORY_MIB works only on Linux. Leave it unset here."
    if (needed := _allocated() // MIB + _LEAST_ROOM_MIB) > mib:
        return f"CHILD_MAX_MEMORY_MIB is {mib}, but a child needs {needed} MiB to start. Raise it."
    return None


def _allocated() -> int:
    found = re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * KIB if found else 0
