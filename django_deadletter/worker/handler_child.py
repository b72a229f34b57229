"""A child that runs handlers."""

import os
import resource
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from django.conf import settings
from django.core.cache import caches
from django.db import Error, connections
from django.urls import set_script_prefix

from ..client.context import SLOTS_VARIABLE
from ..core.conf import MIB, config
from ..core.processes import readable
from ..execution.logs import log_error, logger
from ..execution.run import Host, Run
from ..policy.definitions import find_definition
from ..store import db, outcomes
from ..store.connections import Keeper, cut_if_silent
from .channels import Report, ReportWriter, Ticket, Tickets
from .options import Options
from .slot_table import Board

# For the work around a handler that no task's time-out covers, such as importing its module.
_OVERHEAD_SECONDS = 60.0
# Between looks at the process's memory. Jobs quicker than this cannot add much meanwhile.
_WEIGH_EVERY = 0.002


def _peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / MIB if sys.platform == "darwin" else peak / 1024


class HandlerChild:
    def __init__(self, options: Options, tickets: Tickets, fds: Sequence[int]) -> None:
        board, reports, self.leash = fds
        self.board = Board(board, options.threads)
        self.reports = ReportWriter(reports)
        self.tickets = tickets
        self._threads = options.threads
        self._jobs = 0
        self.tasks: set[str] = set()
        self._most_jobs = config().CHILD_MAX_JOBS
        self._weigh_at = 0.0
        self._peak_mib = _peak_mib()
        self._grown_mib = 0.0

    def run(self) -> None:
        os.environ[SLOTS_VARIABLE] = str(self._threads)
        self.board.record_stacks()
        if self._threads > 1:
            threading.Thread(target=self._pulse, daemon=True).start()
        others = [threading.Thread(target=self._work, args=[n]) for n in range(1, self._threads)]
        for thread in others:
            thread.start()
        # One slot is the main thread, where handlers may set signal handlers.
        self._work(0)
        for thread in others:
            thread.join()

    def _work(self, index: int) -> None:
        try:
            Slot(self, index).work()
        except BaseException as error:
            # Otherwise the slot would be gone, and its job held until its time-out.
            log_error("A worker's child failed", error)
            os._exit(1)

    def _pulse(self) -> None:
        while True:
            self.board.pulse()
            time.sleep(0.1)

    def count_job(self, task: str, is_first: bool) -> None:
        self._jobs += 1
        now = time.monotonic()
        if now < self._weigh_at and self._jobs < self._most_jobs and not is_first:
            return
        self._weigh_at = now + _WEIGH_EVERY
        before, self._peak_mib = self._peak_mib, _peak_mib()
        # What a task loads for its first job is no leak, and a new child would only load it again.
        self._grown_mib += 0 if is_first else self._peak_mib - before
        self.tasks.add(task)
        grown = self._grown_mib
        if self._jobs >= self._most_jobs or grown > config().CHILD_MAX_GROWTH_MIB:
            logger.info("Replacing a child after %d jobs and %d MiB of growth", self._jobs, grown)
            self.board.retire()
            self.reports.send(Report())


class Slot(Host):
    """One thread, which runs one job at a time."""

    def __init__(self, child: HandlerChild, index: int) -> None:
        self._child = child
        self._index = index
        self._keeper = Keeper()
        self.allow = partial(child.board.allow, index)  # type: ignore[method-assign]
        # Each job gets a copy, so it inherits no language, time zone or other context variable.
        # What has to last is made in the original.
        self._context = copy_context()
        self._context.run(caches.all)
        self._context.run(set_script_prefix, settings.FORCE_SCRIPT_NAME or "/")

    def around_handler(self) -> Keeper:
        return self._keeper

    def work(self) -> None:
        child, board = self._child, self._child.board
        while not board.retiring:
            if bundle := child.tickets.take():
                self._work_through(bundle)
            elif child.leash in readable([child.tickets.receiver.fileno(), child.leash], 1):
                break
            else:
                board.clear(self._index)
        connections.close_all()

    def _work_through(self, bundle: list[Ticket]) -> None:
        child, board = self._child, self._child.board
        for ticket in bundle:
            # Announce first and read the clock second: the supervisor does the reverse, so it
            # never takes back a ticket that goes on to run.
            if board.announce(self._index, ticket.number, _OVERHEAD_SECONDS) < ticket.start_by:
                task = ticket.claim.task
                if is_first := task not in child.tasks:
                    self._context.run(find_definition, task)
                self._context.copy().run(self._run, ticket)
                child.count_job(task, is_first)
            board.clear(self._index)
            if board.retiring:
                return

    def _run(self, ticket: Ticket) -> None:
        self._keeper.replace_dead()
        run = Run(ticket.claim, self)
        outcome = run.after_loss(ticket.loss, ticket.lost_after) if ticket.loss else run.execute()
        self.allow(_OVERHEAD_SECONDS)
        has_news = run.has_news(outcome)
        if has_news and not outcome.is_recorded:
            # Receivers expect to find the job finished. In an outage, the supervisor takes over.
            with suppress(Error), cut_if_silent(db.connection()):
                has_news = outcome.is_recorded = bool(outcomes.record([outcome]))
        # Before the receivers run, so that nothing they do can undo a success.
        self._child.reports.send(Report(ticket.number, outcome))
        if has_news:
            try:
                run.announce(outcome)
            except Exception as error:
                log_error("task_finished was not sent", error)
            self._keeper.tidy()
