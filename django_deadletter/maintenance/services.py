"""The work that gives every waiting job a way out. Any number of workers may do it at once."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from ..core.conf import config
from ..core.timings import timings
from ..policy import sources
from ..services.replay import driver
from ..store import claims, counters, db, gate, pending_work, stalls
from . import outbox, pruner, reaper
from .ticker import Ticker

# How long `deadletter reap` goes on with a bridge's replay, and how long if nothing moves.
_PACING = 20.0
_PACING_IN_VAIN = 3.0


@dataclass
class Step:
    name: str
    interval: float
    # Returns how many jobs it moved, and how soon it wants to run again.
    run: Callable[[], tuple[int, float]]
    due: float = 0.0
    # The lookout calls it when it has work.
    is_on_call: bool = False


def steps(witness: str | None = None) -> list[Step]:
    poll, seldom = config().POLL_INTERVAL, timings().service_interval
    on_call = partial(Step, interval=timings().unwoken_service_interval, is_on_call=True)
    # A worker has more passes to come, so it does not wait for a slow broker.
    send = outbox.send_soon if witness else outbox.send
    sending = Step("sent", poll, lambda: (send(), math.inf))
    return [
        on_call("reaped", run=lambda: (reaper.reap(witness), math.inf)),
        on_call("promoted", run=claims.promote),
        on_call("admitted", run=gate.check_due),
        on_call("replayed", run=lambda: (driver.drive(), math.inf)),
        *([sending] if sources.registered else []),
        on_call("folded", run=counters.fold),
        Step("pruned", pruner.INTERVAL, pruner.Pruner()),
        # Last, so the others get a pass even if a module kills the process as it is imported.
        Step("ticked", seldom, Ticker().run),
    ]


class Lookout:
    """Asks one question for many steps, and for the supervisor, which may miss a notification."""

    def __init__(self, plan: list[Step], queues: Collection[str]) -> None:
        self._plan, self._queues = plan, queues
        self._no_deliveries_until = 0.0
        self.step = Step("looked", timings().idle_poll, self._look)

    def may_have_deliveries(self) -> bool:
        return time.monotonic() >= self._no_deliveries_until

    def _look(self) -> tuple[int, float]:
        try:
            found, now = pending_work.read(self._queues), time.monotonic()
        except Exception:
            # One table that cannot be read must not hold up the steps that use the others.
            for step in self._plan:
                if step.is_on_call:
                    step.due = min(step.due, time.monotonic())
            raise
        for step in self._plan:
            step.due = min(step.due, now + max(found.waits.get(step.name, math.inf), 0.0))
        # It runs out, because alerts have to be sent also when this thread hangs.
        self._no_deliveries_until = 0.0 if found.has_deliveries else now + 2 * self.step.interval
        return int(found.has_queued), math.inf


def run_once() -> dict[str, int]:
    """One pass, alone. Returns how many jobs each step moved."""
    reaper.let_workers_answer()
    with db.transaction():
        gate.check_soon()
        stalls.note_reap()
    # A bridge's spool may have the real outcome of a job that would otherwise be reaped as lost.
    counts = {"sent": outbox.send()} if sources.registered else {}
    for step in steps():
        again_in = 0.0
        counts.setdefault(step.name, 0)
        while not again_in:
            moved, again_in = step.run()
            counts[step.name] += moved
    return counts


def pace_replays() -> dict[str, int]:
    """For a site with no worker of ours, where one pass would release a second's worth of jobs."""
    counts, began = {"replayed": 0, "sent": 0}, time.monotonic()
    moved_at = began
    while sources.registered and driver.has_brokered_waiting():
        if time.monotonic() > min(began + _PACING, moved_at + _PACING_IN_VAIN):
            break
        time.sleep(0.2)
        if moved := driver.drive():
            moved_at = time.monotonic()
        counts["replayed"] += moved
        counts["sent"] += outbox.send()
    return counts
