"""The steps that raise and send alerts. They may hang, so they never share a thread with others."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from django.db import connections

from ..core.timings import timings
from ..execution.logs import log_error, logger
from ..monitoring.alerts import delivery
from ..monitoring.alerts.detectors import DETECTORS
from ..store import db
from .services import Step

# For a process that is about to exit. It ends inside the default grace period.
LAST_PASS_SECONDS = 20.0


def steps(may_have_deliveries: Callable[[], bool] = lambda: True) -> list[Step]:
    lease, interval = timings().lease, timings().service_interval
    detecting = [
        Step(detector.__name__, lease * leases, partial(_detect, detector))
        for detector, leases in DETECTORS
    ]
    return [*detecting, Step("delivered", interval, partial(_deliver, may_have_deliveries))]


def _detect(detector: Callable[[], int]) -> tuple[int, float]:
    raised = detector()
    return raised, 0.0 if raised else math.inf


def _deliver(is_worth_a_look: Callable[[], bool]) -> tuple[int, float]:
    return (1, 0.0) if is_worth_a_look() and delivery.send_next() else (0, math.inf)


def last_pass(run: Callable[[Step], tuple[int, float]]) -> None:
    """Run each step until it has nothing left, within a bound."""
    deadline = time.monotonic() + LAST_PASS_SECONDS
    for step in steps():
        again_in = 0.0
        while not again_in and time.monotonic() < deadline:
            again_in = run(step)[1]


def run_once() -> dict[str, int]:
    """One pass, with no supervisor. A channel that hangs is left behind in its thread."""
    counts = Counter({"alerted": 0, "delivered": 0})

    def run(step: Step) -> tuple[int, float]:
        try:
            done, again_in = step.run()
        except Exception as error:
            log_error(f"The maintenance step {step.name!r} failed", error)
            return 0, math.inf
        counts[step.name if step.name in counts else "alerted"] += done
        return done, again_in

    def in_a_thread() -> None:
        last_pass(run)
        connections.close_all()

    if db.connection().in_atomic_block:  # Another thread would not see the caller's rows.
        last_pass(run)
    else:
        thread = threading.Thread(target=in_a_thread, daemon=True)
        thread.start()
        thread.join(LAST_PASS_SECONDS + 1)
        if thread.is_alive():
            logger.warning("An alert channel or a receiver hung. What is unsent stays stored.")
    return dict(counts)
