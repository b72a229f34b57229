"""The child process that runs handlers, with one thread for each slot."""

import os
import resource
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import cast

from django.conf import settings
from django.core.cache import caches
from django.db import Error, connections
from django.urls import set_script_prefix

from ..client.context import SLOTS_VARIABLE, running, started_by
from ..core.conf import MIB, config
from ..core.processes import readable
from ..core.records import Claim, Outcome
from ..execution.endings import AttemptReport, decide
from ..execution.failures import OUT_OF_MEMORY
from ..execution.job_log import Ring
from ..execution.logs import log_error, logger
from ..execution.run import Host, Run
from ..execution.traffic import watched
from ..policy.definitions import find_definition
from ..store import db, outcomes
from ..store.connections import ConnectionCleaner, bound, cut_if_silent, shared
from . import memory
from .channels import Assignment, AssignmentChannel, ChildReport, ReportWriter
from .job_clock import JobClock
from .options import Options
from .slot_table import SlotTable

# The time limit for work that no task's time-out covers, such as importing the task's module.
_OVERHEAD_SECONDS = 60.0
# The least time between two checks of the process's memory. Quicker jobs cannot add much meanwhile.
_MEMORY_CHECK_SECONDS = 0.002
# An async job's event loop takes three file descriptors, and its requests take more.
_FILES_PER_SLOT = 16


def _peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / MIB if sys.platform == "darwin" else peak / 1024


def _allow_open_files(count: int) -> None:
    """Raise this process's limit on open files, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # A negative limit is none.
        allowed = min(count, hard) if hard >= 0 else count
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


class HandlerChild:
    def __init__(self, options: Options, channel: AssignmentChannel, fds: Sequence[int]) -> None:
        table_fd, reports_fd, self.stop_fd = fds
        self.table = SlotTable(table_fd, options.threads)
        self.reports = ReportWriter(reports_fd)
        self.channel = channel
        self._processes, self._threads = options.processes, options.threads
        self._jobs = 0
        self.tasks: set[str] = set()
        self._most_jobs = config().CHILD_MAX_JOBS
        self._next_memory_check = 0.0
        self._peak_mib = _peak_mib()
        self._grown_mib = 0.0
        self._is_capped = threading.Event()
        self.bound = bound.ConnectionBound(options.budget, self)
        # The clocks of the attempts that are running, by their jobs' ids.
        self.clocks: dict[int, JobClock] = {}
        # A slot's own thread finds its `clock` here, also before and after the handler.
        self.this_slot = threading.local()

    def run(self) -> None:
        os.environ[SLOTS_VARIABLE] = str(self._threads)
        _allow_open_files(self._threads * _FILES_PER_SLOT)
        shared.enable(self.bound)
        self.bound.install()
        self.table.record_stacks()
        if self._threads > 1:
            threading.Thread(target=self._pulse, daemon=True).start()
        others = [threading.Thread(target=self._work, args=[n]) for n in range(1, self._threads)]
        memory.start_and_cap(others)
        self._is_capped.set()
        # One slot is the main thread, where handlers may set signal handlers.
        self._work(0)
        for thread in others:
            thread.join()

    def _work(self, index: int) -> None:
        try:
            self._is_capped.wait()
            HandlerSlot(self, index).work()
        except BaseException as error:
            # Otherwise the slot would be gone, and its job held until its time-out.
            log_error("A worker's child failed", error)
            os._exit(1)

    def _pulse(self) -> None:
        while True:
            self.table.pulse()
            time.sleep(0.1)

    def children(self) -> int:
        # The first child may begin before the supervisor has started the others.
        return max(self.table.children, self._processes)

    def job_here(self) -> JobClock | None:
        if clock := getattr(self.this_slot, "clock", None):
            return cast(JobClock, clock)
        job = running.get() or started_by.get()
        return self.clocks.get(int(job.id)) if job and job.id else None

    def is_in_effect(self) -> bool:
        return watched.get() is not None

    def before_connecting(self) -> None:
        # A lone slot needs no such care: its own connection is idle whenever an effect is written.
        if self._threads > 1:
            shared.open_early()

    def count_job(self, task: str, is_first: bool) -> None:
        """Count a finished job, and retire this child if it has run too many or grown too much."""
        self._jobs += 1
        now = time.monotonic()
        if now < self._next_memory_check and self._jobs < self._most_jobs and not is_first:
            return
        self._next_memory_check = now + _MEMORY_CHECK_SECONDS
        before, self._peak_mib = self._peak_mib, _peak_mib()
        # What a task loads for its first job is no leak, and a new child would only load it again.
        self._grown_mib += 0 if is_first else self._peak_mib - before
        self.tasks.add(task)
        grown = self._grown_mib
        is_spent = self._jobs >= self._most_jobs or grown > config().CHILD_MAX_GROWTH_MIB
        if is_spent and not self.table.retiring:
            logger.info("Replacing a child after %d jobs and %d MiB of growth", self._jobs, grown)
            self.table.retire()
            self.reports.send(ChildReport())


class HandlerSlot(Host):
    """One thread, which runs one job at a time."""

    def __init__(self, child: HandlerChild, index: int) -> None:
        self._child = child
        self._index = index
        self._connections = ConnectionCleaner()
        self._bounded = bound.of_this_thread()
        self.allow = partial(child.table.allow, index)  # type: ignore[method-assign]
        # Each job gets a copy, so it inherits no language, time zone or other context variable.
        # The caches and the script prefix have to last, so they are set up in the original.
        self._context = copy_context()
        self._context.run(caches.all)
        self._context.run(set_script_prefix, settings.FORCE_SCRIPT_NAME or "/")

    def new_ring(self) -> Ring:
        return self._child.table.begin_log(self._index)

    def around_handler(self) -> ConnectionCleaner:
        return self._connections

    def work(self) -> None:
        child, table = self._child, self._child.table
        while not table.retiring:
            child.bound.tidy()
            if bundle := child.channel.take():
                self._run_bundle(bundle)
            elif child.stop_fd in readable([child.channel.receiver.fileno(), child.stop_fd], 1):
                break
            else:
                table.clear(self._index)
        connections.close_all()

    def _run_bundle(self, bundle: list[Assignment]) -> None:
        child, table = self._child, self._child.table
        for assignment in bundle:
            # Announce first and read the clock second: the supervisor does the reverse, so it
            # never takes back an assignment that goes on to run.
            if (
                table.announce(self._index, assignment.number, _OVERHEAD_SECONDS)
                < assignment.start_by
            ):
                task = assignment.claim.task
                clock = self._begin(assignment.claim.id)
                if is_first := task not in child.tasks:
                    self._context.run(find_definition, task)
                self._context.copy().run(self._run, assignment)
                self._end(assignment.claim.id, clock)
                child.count_job(task, is_first)
            table.clear(self._index)
            if table.retiring:
                return

    def _begin(self, job_id: int) -> JobClock:
        """Start an attempt's clock, and keep this slot's open connections for it."""
        child = self._child
        clock = child.clocks[job_id] = child.this_slot.clock = JobClock(child.table, self._index)
        for connection in self._bounded:
            connection.begin_job(clock)
        return clock

    def _end(self, job_id: int, clock: JobClock) -> None:
        clock.end()
        # The job's next attempt may already have begun in another slot.
        if self._child.clocks.get(job_id) is clock:
            self._child.clocks.pop(job_id, None)
        for connection in self._bounded:
            connection.end_job()

    def _run(self, assignment: Assignment) -> None:
        self._connections.replace_dead()
        run = Run(assignment.claim, self)
        outcome = (
            run.after_loss(assignment.loss, assignment.lost_after, assignment.lost_log)
            if assignment.loss
            else run.execute()
        )
        self.allow(_OVERHEAD_SECONDS)
        if not assignment.loss and outcome.failure and outcome.failure.reason == OUT_OF_MEMORY:
            outcome = self._after_running_out_of_memory(assignment.claim, outcome)
        has_news = run.has_news(outcome)
        if has_news and not outcome.is_recorded:
            self._child.table.begin_recording(self._index)
            # Receivers expect to find the job finished. In an outage, the supervisor takes over.
            with suppress(Error), shared.borrow(), cut_if_silent(db.connection()):
                has_news = outcome.is_recorded = bool(outcomes.record([outcome]))
        # The report goes before the receivers run, so that nothing they do can undo a success.
        self._child.reports.send(ChildReport(assignment.number, outcome))
        if has_news:
            try:
                run.announce(outcome)
            except Exception as error:
                log_error("task_finished was not sent", error)
            self._connections.tidy()

    def _after_running_out_of_memory(self, claim: Claim, outcome: Outcome) -> Outcome:
        """Retire this child. If it runs other jobs too, any of them may have taken the memory."""
        self._child.table.retire()
        if len(self._child.clocks) == 1 or not outcome.failure:
            return outcome
        report = AttemptReport.of_loss(outcome.failure, outcome.seconds, is_shared=True)
        report.log = outcome.log
        return decide(report, claim, None)
