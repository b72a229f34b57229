"""A child that runs handlers."""

import os
import resource
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context

from django.conf import settings
from django.core.cache import caches
from django.db import Error, connections
from django.urls import set_script_prefix

from ..conf import MIB, config
from ..execution.attempt import Host, Run
from ..policy.definitions import find_definition
from ..store import db, outcomes
from .board import Board
from .channels import Report, ReportWriter, Ticket, Tickets, readable
from .connections import Keeper, cut_if_silent
from .logs import log_error, logger
from .options import Options

# For the work around a handler that no task's time-out covers, such as importing its module.
_OVERHEAD_SECONDS = 60.0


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
        self._tasks: set[str] = set()
        self._peak_mib = _peak_mib()
        self._grown_mib = 0.0

    def run(self) -> None:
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

    def count_job(self, task: str) -> None:
        self._jobs += 1
        before, self._peak_mib = self._peak_mib, _peak_mib()
        # What a task loads for its first job is no leak, and a new child would only load it again.
        self._grown_mib += self._peak_mib - before if task in self._tasks else 0
        self._tasks.add(task)
        grown = self._grown_mib
        if self._jobs >= config().CHILD_MAX_JOBS or grown > config().CHILD_MAX_GROWTH_MIB:
            logger.info("Replacing a child after %d jobs and %d MiB of growth", self._jobs, grown)
            self.board.retire()
            self.reports.send(Report())


class Slot(Host):
    """One thread, which runs one job at a time."""

    def __init__(self, child: HandlerChild, index: int) -> None:
        self._child = child
        self._index = index
        self._keeper = Keeper()
        # Each job gets a copy, so it inherits no language, time zone or other context variable.
        # What has to last is made in the original.
        self._context = copy_context()
        self._context.run(caches.all)
        self._context.run(set_script_prefix, settings.FORCE_SCRIPT_NAME or "/")

    def allow(self, seconds: float) -> None:
        self._child.board.allow(self._index, seconds)

    def around_handler(self) -> Keeper:
        return self._keeper

    def work(self) -> None:
        child, board = self._child, self._child.board
        while not board.retiring:
            if (ticket := child.tickets.take()) is None:
                if child.leash in readable([child.tickets.receiver.fileno(), child.leash], 1):
                    break
                board.clear(self._index)
                continue
            # Announce first and read the clock second: the supervisor does the reverse, so it
            # never takes back a ticket that goes on to run.
            board.announce(self._index, ticket.number, _OVERHEAD_SECONDS)
            if time.monotonic() < ticket.start_by:
                self._context.run(find_definition, ticket.claim.task)
                self._context.copy().run(self._run, ticket)
                child.count_job(ticket.claim.task)
            board.clear(self._index)
        connections.close_all()

    def _run(self, ticket: Ticket) -> None:
        self._keeper.replace_dead()
        run = Run(ticket.claim, self)
        outcome = run.judge_loss(ticket.loss, ticket.lost_after) if ticket.loss else run.execute()
        self.allow(_OVERHEAD_SECONDS)
        holds = True
        if run.has_news(outcome) and not outcome.is_recorded:
            # Receivers expect to find the job finished. In an outage, the supervisor takes over.
            with suppress(Error), cut_if_silent(db.connection()):
                holds = outcome.is_recorded = bool(outcomes.record([outcome]))
        # Before the receivers run, so that nothing they do can undo a success.
        self._child.reports.send(Report(ticket.number, outcome))
        if holds and run.has_news(outcome):
            try:
                run.announce(outcome)
            except Exception as error:
                log_error("task_finished was not sent", error)
            self._keeper.tidy()
