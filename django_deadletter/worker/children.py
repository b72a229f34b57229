"""The supervisor's view of its children: keep enough of them, and stop those that must stop."""

import math
import os
import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import count

from ..core.records import Claim, SlotState
from ..execution.logs import logger
from .channels import Report, ReportReader
from .fork_server import Nursery, Role
from .slot_table import Board, Running

# Time for a child to write its stack before it is killed.
_DUMP_SECONDS = 0.04
# And for it to begin, on a machine so busy that it waits for a core.
_DUMP_PATIENCE = 1.0
_EXIT_SECONDS = 5.0
# Between starts of a child that died with no job to blame.
_RESPAWN_SECONDS = 1.0


@dataclass
class Child:
    number: int
    name: str
    role: Role
    board: Board
    reports: ReportReader
    # Closing it wakes the child's idle slots, so that they exit.
    leash: int | None
    # What the board showed at the last look.
    running: list[Running] = field(default_factory=list)
    overdue: set[int] = field(default_factory=set)
    kill_at: float = math.inf
    # Asking for its stack interrupts calls into C, so what it reports after that does not count.
    interrupted: bool = False
    awaits_stack_until: float = 0.0
    starved: bool = False
    killed: bool = False

    def look(self) -> list[Report]:
        """The board, then the reports: in that order no ticket slips between them."""
        running = self.board.running()
        if self.interrupted:
            self.running = list({slot.ticket: slot for slot in running + self.running}.values())
            self.reports.read()
            return []
        self.running = running
        return self.reports.read()


@dataclass(frozen=True)
class Death:
    running: list[Running]
    overdue: set[int]
    # None if we killed it.
    cause: str | None
    stack: str
    # One thread kept the GIL from the others, so a job that was late may not be to blame.
    starved: bool


class Children:
    def __init__(self, nursery: Nursery, grace: float) -> None:
        self._nursery = nursery
        self._grace = grace
        self._all: dict[int, Child] = {}
        self._numbers = count(1)
        self._no_spawn_before: dict[Role, float] = {}

    def __len__(self) -> int:
        return len(self._all)

    def fds(self) -> list[int]:
        pipes = [child.reports.fd for child in self._all.values() if not child.reports.at_end]
        return [self._nursery.fileno(), *pipes]

    def keep(self, role: Role, names: Sequence[str], slots: int, now: float) -> None:
        """Have a child that takes work for each name. One that is retiring is replaced at once."""
        active = {c.name: c for c in self._all.values() if c.role == role and c.leash is not None}
        for name in active.keys() - names:
            self._retire(active[name])
        if now >= self._no_spawn_before.get(role, 0):
            for name in names:
                if name not in active:
                    self._spawn(role, name, slots)

    def slots(self, claim_of: Callable[[int], Claim | None], now: float) -> list[SlotState]:
        states = []
        for child in self._all.values():
            # One that is on its way out shows only what it still runs, under a name of its own.
            name = child.name if child.leash is not None else f"{child.name}-retired-{child.number}"
            for index, (looped_at, ticket, allowed) in enumerate(child.board.loops()):
                state = SlotState(f"{name}.{index}", round(max(0.0, now - looped_at), 3))
                if claim := claim_of(ticket):
                    state.job_id, state.task, state.timeout = claim.id, claim.task, allowed
                if claim or child.leash is not None:
                    states.append(state)
        return states

    def look(self) -> tuple[set[int], list[Report]]:
        """The announced tickets, and the new reports."""
        announced: set[int] = set()
        reports: list[Report] = []
        for child in self._all.values():
            reports += child.look()
            announced.update(slot.ticket for slot in child.running)
            if child.board.retiring:
                self._retire(child)
        return announced, reports

    def enforce_deadlines(self, cancelled: Collection[int], now: float) -> None:
        for child in self._all.values():
            child.overdue = {
                slot.ticket
                for slot in child.running
                if slot.deadline < now or slot.ticket in cancelled
            }
            if child.overdue and not child.interrupted:
                self._retire(child)
                # A thread cannot be killed alone, so its neighbours get the grace period.
                alone = len(child.overdue) == len(child.running)
                child.kill_at = min(child.kill_at, now if alone else now + self._grace)
            elif child.leash is None and not child.running:
                # Threads or pools that a handler left behind may keep it from exiting.
                child.kill_at = min(child.kill_at, now + _EXIT_SECONDS)
            elif not child.interrupted:
                child.kill_at = math.inf

            if now >= child.kill_at and child.overdue and not child.interrupted:
                child.interrupted, child.starved = True, child.board.is_starved(now)
                self._nursery.dump_stack(child.number)
                child.kill_at, child.awaits_stack_until = now + _DUMP_SECONDS, now + _DUMP_PATIENCE
            elif now < child.awaits_stack_until and not child.board.has_stack():
                child.kill_at = now + _DUMP_SECONDS
            elif now >= child.kill_at:
                self._kill(child)

    def stop_running(self, tickets: Collection[int]) -> None:
        for child in self._all.values():
            if any(slot.ticket in tickets for slot in child.board.running()):
                self._kill(child)

    def kill_all(self) -> None:
        for child in self._all.values():
            self._kill(child)

    def bury_next(self, now: float) -> tuple[list[Report], Death]:
        """Call it when the nursery is readable. Returns the child's last reports too."""
        number, code = self._nursery.next_exit()
        child = self._all.pop(number)
        cause = None if child.killed else describe_exit(code)
        reports = child.look()
        death = Death(child.running, child.overdue, cause, child.board.last_stack(), child.starved)
        if (child.overdue or (cause and code)) and not any(s.ticket > 0 for s in death.running):
            logger.warning("A child that ran no job ended: %s", cause or "it hung")
            self._no_spawn_before[child.role] = now + _RESPAWN_SECONDS
        self._retire(child)
        os.close(child.reports.fd)
        os.close(child.board.fd)
        return reports, death

    def _spawn(self, role: Role, name: str, slots: int) -> None:
        board = Board.create(slots)
        reports, their_reports = os.pipe()
        their_leash, leash = os.pipe()
        child = Child(next(self._numbers), name, role, board, ReportReader(reports), leash)
        self._all[child.number] = child
        self._nursery.spawn(child.number, role, [board.fd, their_reports, their_leash])
        os.close(their_reports)
        os.close(their_leash)

    def _retire(self, child: Child) -> None:
        if child.leash is not None:
            child.board.retire()
            os.close(child.leash)
            child.leash = None

    def _kill(self, child: Child) -> None:
        self._retire(child)
        if not child.killed:
            child.killed = True
            self._nursery.kill(child.number)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"killed by signal {-code}"
