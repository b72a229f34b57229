"""The child that runs the steps of maintenance, each at its own pace."""

import math
import time
from collections.abc import Sequence

from django.db import Error, connections

from ..conf import config
from ..store import db
from . import reaper
from .board import Board
from .channels import Report, ReportWriter, readable
from .connections import Keeper, cut_if_silent, discard
from .logs import brief, log_error, logger
from .maintenance import Step, steps
from .options import Options

# On the board, where a handler's child shows a ticket.
_BUSY = -1
_BURST_INTERVAL = 0.05


def run(options: Options, fds: Sequence[int]) -> None:
    board, reports, leash = Board(fds[0], 1), ReportWriter(fds[1]), fds[2]
    board.record_stacks()
    keeper = Keeper()
    plan = steps(options.name)
    failing: set[str] = set()
    try:
        reaper.let_workers_answer()
    except Error:
        discard(db.connection())

    while not readable([leash], min(step.due for step in plan) - time.monotonic()):
        step = min(plan, key=lambda step: step.due)
        # The supervisor replaces a child that hangs, in a project's code or anywhere else.
        board.announce(0, _BUSY, max(config().LEASE, 30))
        moved, again_in = _run_step(step, failing)
        keeper.tidy()
        board.clear(0)
        interval = _BURST_INTERVAL if options.burst else step.interval
        step.due = time.monotonic() + min(interval, again_in)
        if moved:
            reports.send(Report())
    connections.close_all()


def _run_step(step: Step, failing: set[str]) -> tuple[int, float]:
    """One step's failure stops no other, and is logged once until the step works again."""
    try:
        with cut_if_silent(db.connection()):
            result = step.run()
    except Exception as error:
        discard(db.connection())
        if db.is_outage(error):  # The supervisor reports those.
            logger.debug("Maintenance is waiting for the database (%s).", brief(error))
        elif step.name not in failing:
            log_error(f"The maintenance step {step.name!r} failed", error)
            failing.add(step.name)
        return 0, math.inf
    failing.discard(step.name)
    return result
