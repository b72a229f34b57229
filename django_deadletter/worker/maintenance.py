"""The work that gives every waiting job a way out. Any number of workers may do it at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .. import sources
from ..conf import config
from ..replay import driver
from ..store import claims, db, gate, stalls, tallies
from . import outbox, pruning, reaper
from .ticker import Ticker


@dataclass
class Step:
    name: str
    interval: float
    # Returns how many jobs it moved, and how soon it wants to run again.
    run: Callable[[], tuple[int, float]]
    due: float = 0.0


def steps(witness: str | None = None) -> list[Step]:
    poll, seldom = config().POLL_INTERVAL, config().LEASE / 10
    # A worker has more passes to come, so it does not wait for a slow broker.
    send = outbox.send_soon if witness else outbox.send
    sending = Step("sent", poll, lambda: (send(), math.inf))
    return [
        Step("reaped", seldom, lambda: (reaper.reap(witness), math.inf)),
        Step("promoted", poll, claims.promote),
        Step("admitted", poll, gate.check_due),
        Step("replayed", poll, lambda: (driver.drive(), math.inf)),
        *([sending] if sources.registered else []),
        Step("folded", seldom, tallies.fold),
        Step("pruned", pruning.INTERVAL, pruning.Pruner()),
        # Last, so the others get a pass even if a module kills the process as it is imported.
        Step("ticked", seldom, Ticker().run),
    ]


def run_once() -> dict[str, int]:
    """One pass, alone. Returns how many jobs each step moved."""
    reaper.let_workers_answer()
    with db.transaction():
        gate.check_soon()
        stalls.note_reap()
    counts = {}
    for step in steps():
        counts[step.name], again_in = step.run()
        while not again_in:
            moved, again_in = step.run()
            counts[step.name] += moved
    return counts
