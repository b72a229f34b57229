"""The supervisor's control of its children: it starts, watches, retires and kills them."""

import math
import os
import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import count

from ..core.records import Claim, SlotState
from ..execution.logs import logger
from .channels import ChildReport, ReportReader
from .fork_server import EntryPoint, ForkServer
from .slot_table import BusySlot, SlotTable

# How long a child gets to write its stack before it is killed.
_DUMP_SECONDS = 0.04
# How long it gets to begin writing, on a machine so busy that it waits for a core.
_DUMP_START_SECONDS = 1.0
# How long a retired child with no job gets to exit by itself.
_EXIT_SECONDS = 5.0
# The pause before replacing a child that died while it ran no job.
_RESPAWN_SECONDS = 1.0


@dataclass
class Child:
    number: int
    name: str
    entry_point: EntryPoint
    table: SlotTable
    reports: ReportReader
    # Closing this pipe wakes the child's idle slots, so that they exit. It is None once retired.
    stop_fd: int | None
    # What the slot table showed at the last poll.
    running: list[BusySlot] = field(default_factory=list)
    # The assignments that are past their time limit, or cancelled.
    overdue: set[int] = field(default_factory=set)
    kill_at: float = math.inf
    # Asking for a child's stack interrupts calls into C, so its later reports do not count.
    interrupted: bool = False
    awaits_stack_until: float = 0.0
    starved: bool = False
    killed: bool = False

    @property
    def is_retired(self) -> bool:
        return self.stop_fd is None

    def poll(self) -> list[ChildReport]:
        """Read the slot table and then return the new reports. That order misses no assignment."""
        running = self.table.running()
        if self.interrupted:
            self.running = list({slot.assignment: slot for slot in running + self.running}.values())
            self.reports.read()
            return []
        self.running = running
        return self.reports.read()


@dataclass(frozen=True)
class ChildExit:
    """How a child ended, and what it was running."""

    running: list[BusySlot]
    overdue: set[int]
    # The exit code or signal in words, or None if the supervisor killed the child.
    cause: str | None
    stack: str
    # What each assignment had logged.
    logs: dict[int, str]
    # One thread kept the GIL from the others, so an overdue job may not be at fault.
    starved: bool


class Children:
    def __init__(self, fork_server: ForkServer, grace: float) -> None:
        self._fork_server = fork_server
        self._grace = grace
        self._all: dict[int, Child] = {}
        self._numbers = count(1)
        self._no_spawn_before: dict[EntryPoint, float] = {}

    def __len__(self) -> int:
        return len(self._all)

    def fds(self) -> list[int]:
        pipes = [child.reports.fd for child in self._all.values() if not child.reports.at_end]
        return [self._fork_server.fileno(), *pipes]

    def keep(self, entry_point: EntryPoint, names: Sequence[str], slots: int, now: float) -> None:
        """Keep one working child for each name, and retire the rest. A retired one is replaced."""
        active = {
            child.name: child
            for child in self._all.values()
            if child.entry_point == entry_point and not child.is_retired
        }
        for name in active.keys() - names:
            self._retire(active[name])
        if now >= self._no_spawn_before.get(entry_point, 0):
            for name in names:
                if name not in active:
                    self._spawn(entry_point, name, slots)

    def slot_states(self, claim_of: Callable[[int], Claim | None], now: float) -> list[SlotState]:
        """Return what each slot is doing, for the heartbeat."""
        states = []
        for child in self._all.values():
            # A retired child shows only what it still runs, under a name of its own.
            name = f"{child.name}-retired-{child.number}" if child.is_retired else child.name
            for index, loop in enumerate(child.table.loops(now)):
                state = SlotState(f"{name}.{index}", round(loop.seconds_ago, 3))
                if claim := claim_of(loop.assignment):
                    state.job_id, state.task, state.timeout = claim.id, claim.task, loop.allowed
                    state.waiting_for = loop.paused_for and round(loop.paused_for, 3)
                if claim or not child.is_retired:
                    states.append(state)
        return states

    def hold_waiting(self, is_held: bool, now: float) -> set[int]:
        """Keep jobs that wait for the database from going on, or let them. Return those held."""
        for child in self._all.values():
            child.table.is_held = is_held
        if not is_held:
            return set()
        loops = (loop for child in self._all.values() for loop in child.table.loops(now))
        return {loop.assignment for loop in loops if loop.paused_for is not None}

    def recording(self) -> set[int]:
        """Return the latest assignments whose outcomes the children write themselves."""
        return {number for child in self._all.values() for number in child.table.recording()}

    def poll(self) -> tuple[set[int], list[ChildReport]]:
        """Return the assignments that slots have announced, and the new reports."""
        announced: set[int] = set()
        reports: list[ChildReport] = []
        for child in self._all.values():
            reports += child.poll()
            announced.update(slot.assignment for slot in child.running)
            if child.table.retiring:
                self._retire(child)
        return announced, reports

    def enforce_deadlines(self, cancelled: Collection[int], now: float) -> None:
        """Kill each child that runs an overdue or cancelled job, after asking for its stack."""
        for child in self._all.values():
            child.overdue = {
                slot.assignment
                for slot in child.running
                if slot.deadline < now or slot.assignment in cancelled
            }
            if child.overdue and not child.interrupted:
                self._retire(child)
                # A thread cannot be killed alone, so its neighbours get the grace period.
                alone = len(child.overdue) == len(child.running)
                child.kill_at = min(child.kill_at, now if alone else now + self._grace)
            elif child.is_retired and not child.running:
                # Threads or pools that a handler left behind may keep it from exiting.
                child.kill_at = min(child.kill_at, now + _EXIT_SECONDS)
            elif not child.interrupted:
                child.kill_at = math.inf

            if now >= child.kill_at and child.overdue and not child.interrupted:
                child.interrupted, child.starved = True, child.table.is_starved(now)
                self._fork_server.dump_stack(child.number)
                child.kill_at = now + _DUMP_SECONDS
                child.awaits_stack_until = now + _DUMP_START_SECONDS
            elif now < child.awaits_stack_until and not child.table.has_stack():
                child.kill_at = now + _DUMP_SECONDS
            elif now >= child.kill_at:
                self._kill(child)

    def stop_running(self, assignments: Collection[int]) -> None:
        """Kill at once each child that runs one of these assignments."""
        for child in self._all.values():
            if any(slot.assignment in assignments for slot in child.table.running()):
                self._kill(child)

    def kill_all(self) -> None:
        for child in self._all.values():
            self._kill(child)

    def collect_exit(self, now: float) -> tuple[list[ChildReport], ChildExit]:
        """Return an ended child's last reports and exit, once the fork server is readable."""
        number, code = self._fork_server.next_exit()
        child = self._all.pop(number)
        self._tell_number(child.entry_point)
        cause = None if child.killed else describe_exit(code)
        reports = child.poll()
        stack = child.table.last_stack()
        logs = child.table.last_logs({slot.assignment for slot in child.running})
        ended = ChildExit(child.running, child.overdue, cause, stack, logs, child.starved)
        ran_a_job = any(slot.assignment > 0 for slot in child.running)
        if (child.overdue or (cause and code)) and not ran_a_job:
            logger.warning("A child that ran no job ended: %s", cause or "it hung")
            self._no_spawn_before[child.entry_point] = now + _RESPAWN_SECONDS
        self._retire(child)
        os.close(child.reports.fd)
        os.close(child.table.fd)
        return reports, ended

    def _spawn(self, entry_point: EntryPoint, name: str, slots: int) -> None:
        table = SlotTable.create(slots)
        reports, their_reports = os.pipe()
        their_stop_fd, stop_fd = os.pipe()
        child = Child(next(self._numbers), name, entry_point, table, ReportReader(reports), stop_fd)
        self._all[child.number] = child
        self._tell_number(entry_point)
        self._fork_server.spawn(child.number, entry_point, [table.fd, their_reports, their_stop_fd])
        os.close(their_reports)
        os.close(their_stop_fd)

    def _tell_number(self, entry_point: EntryPoint) -> None:
        """Tell the children how many they are, because they share the worker's connections."""
        alike = [child for child in self._all.values() if child.entry_point == entry_point]
        for child in alike:
            child.table.children = len(alike)

    def _retire(self, child: Child) -> None:
        if child.stop_fd is not None:
            child.table.retire()
            os.close(child.stop_fd)
            child.stop_fd = None

    def _kill(self, child: Child) -> None:
        self._retire(child)
        if not child.killed:
            child.killed = True
            self._fork_server.kill(child.number)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"killed by signal {-code}"
