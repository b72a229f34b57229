"""The machine's own time, also in a worker whose clock is skewed."""

import time

from time_machine import escape_hatch


def true_time():
    return escape_hatch.time.time() if escape_hatch.is_travelling() else time.time()
