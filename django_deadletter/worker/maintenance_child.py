"""The child that runs the steps of maintenance, each at its own pace. Alerts have a thread."""

import math
import threading
import time
from collections.abc import Iterator, Sequence

from django.db import Error, connections

from ..core.processes import readable
from ..core.timings import timings
from ..execution.logs import brief, log_error, logger
from ..maintenance import alerter, outbox, reaper
from ..maintenance.loading import without_hanging
from ..maintenance.services import Lookout, Step, steps
from ..monitoring.alerts import delivery
from ..store import db
from ..store.connections import Keeper, cut_if_silent, discard
from .channels import Report, ReportWriter
from .options import Options
from .slot_table import Board

_BURST_INTERVAL = 0.05


@without_hanging()
def run(options: Options, fds: Sequence[int]) -> None:
    board, reports, leash = Board(fds[0], 2), ReportWriter(fds[1]), fds[2]
    board.record_stacks()
    plan = steps(options.name)
    lookout = Lookout(plan, options.queues)
    # A daemon, so that a failure of this thread ends the child.
    alert_thread = threading.Thread(target=_alert, args=[board, leash, lookout], daemon=True)
    alert_thread.start()
    # The supervisor replaces a child that hangs, in a project's code or anywhere else.
    slot = _Slot(board, 0, timings().maintenance_timeout)
    try:
        reaper.let_workers_answer()
    except Error:
        discard(db.connection())

    first_pass = {step.name for step in plan}
    for step in _as_they_fall_due([*plan, lookout.step], leash):
        with cut_if_silent(db.connection()):
            moved, again_in = slot.run(step)
        interval = _BURST_INTERVAL if options.burst else step.interval
        step.due = time.monotonic() + min(interval, again_in)
        ends_first_pass = again_in > 0 and first_pass == {step.name}
        if again_in:
            first_pass.discard(step.name)
        if moved or ends_first_pass:
            reports.send(Report(maintained=ends_first_pass))
    if options.burst:  # What its last pass has queued for other systems' workers.
        slot.run(Step("sent", 0, lambda: (outbox.send(), math.inf)))
    connections.close_all()
    alert_thread.join()


def _alert(board: Board, leash: int, lookout: Lookout) -> None:
    slot = _Slot(board, 1, delivery.TRY_SECONDS)
    for step in _as_they_fall_due(alerter.steps(lookout.may_have_deliveries), leash):
        step.due = time.monotonic() + min(step.interval, slot.run(step)[1])
    alerter.last_pass(slot.run)
    connections.close_all()


def _as_they_fall_due(plan: list[Step], leash: int) -> Iterator[Step]:
    while not readable([leash], min(step.due for step in plan) - time.monotonic()):
        yield min(plan, key=lambda step: step.due)


class _Slot:
    """One thread's place on the board."""

    def __init__(self, board: Board, index: int, seconds: float) -> None:
        self._board, self._index, self._seconds = board, index, seconds
        self._keeper = Keeper()
        self._failing: set[str] = set()

    def run(self, step: Step) -> tuple[int, float]:
        # Where a handler's child shows a ticket. Each slot has its own, and none is a job's.
        self._board.announce(self._index, -1 - self._index, self._seconds)
        result = _run_step(step, self._failing)
        self._keeper.tidy()
        if result[0]:  # A project's code may have found one of its own connections dead.
            self._keeper.replace_dead()
        self._board.clear(self._index)
        return result


def _run_step(step: Step, failing: set[str]) -> tuple[int, float]:
    """One step's failure stops no other, and is logged once until the step works again."""
    try:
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
