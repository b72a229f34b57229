"""The jobs that a supervisor holds, from their claim until they have an outcome."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

from ..core.records import Claim, Failure
from ..errors import JobError, Timeout, WorkerLost
from ..execution.endings import AttemptReport, decide
from ..execution.failures import describe_loss
from ..execution.logs import logger
from .channels import Report, Ticket, Tickets
from .children import Death
from .database_thread import hand_back
from .writing import Ended

# How long a ticket may wait for a child. One claimed ahead is soon wanted by other workers.
_FOR_A_FREE_SLOT = 1.0
_AHEAD = 0.1
# Covers the moment between a child's write to the board and our seeing it.
_MARGIN = 0.005
# Tickets claimed ahead travel together, but each slot gets several bundles, to share out the work.
_LARGEST_BUNDLE = 32
_BUNDLES_PER_SLOT = 4


class Holdings:
    def __init__(self, tickets: Tickets) -> None:
        self._tickets = tickets
        self._held: dict[int, Ticket] = {}
        self._unsent: deque[list[Ticket]] = deque()
        # The tickets whose handlers have to be stopped.
        self.cancelled: set[int] = set()
        self._numbers = count(1)
        self._ended: list[Ended] = []

    def __len__(self) -> int:
        return len(self._held)

    def take_ended(self) -> list[Ended]:
        ended, self._ended = self._ended, []
        return ended

    def claims(self) -> set[tuple[int, int]]:
        return {(ticket.claim.id, ticket.claim.token) for ticket in self._held.values()}

    def claim_of(self, number: int) -> Claim | None:
        return ticket.claim if (ticket := self._held.get(number)) else None

    def keyed(self) -> set[int]:
        return {n for n, t in self._held.items() if t.claim.key_scope and not t.loss}

    def dispatch(self, claims: Sequence[Claim], slots: int, now: float, not_after: float) -> None:
        free = max(slots - len(self._held), 0)
        for claim in claims[:free]:
            self._issue(claim, min(now + _FOR_A_FREE_SLOT, not_after))
        start_by = min(now + _AHEAD, not_after)
        ahead = [Ticket(next(self._numbers), start_by, claim) for claim in claims[free:]]
        self._held.update((ticket.number, ticket) for ticket in ahead)
        size = min(len(ahead) // (slots * _BUNDLES_PER_SLOT) or 1, _LARGEST_BUNDLE)
        self._unsent += (ahead[start : start + size] for start in range(0, len(ahead), size))

    def send(self) -> None:
        while self._unsent:
            bundle = [ticket for ticket in self._unsent.popleft() if ticket.number in self._held]
            sent = self._tickets.offer(bundle) if bundle else 0
            if rest := bundle[sent:]:
                self._unsent.appendleft(rest)
                if not sent:
                    return

    def settle(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if report.outcome and (ticket := self._held.pop(report.ticket, None)):
                self._ended.append(Ended(ticket.claim, report.outcome))

    def take_back_unstarted(self, announced: Collection[int], now: float) -> None:
        """`now` was read before the boards were."""
        expired = now - _MARGIN
        for ticket in [t for t in self._held.values() if t.start_by < expired]:
            if ticket.number not in announced:
                del self._held[ticket.number]
                if ticket.loss:
                    self._issue(
                        ticket.claim, now + _FOR_A_FREE_SLOT, ticket.loss, ticket.lost_after
                    )
                else:
                    self._ended.append(hand_back(ticket.claim))

    def take_back_all(self) -> None:
        """When no child is left. A loss that was never judged is left for the reaper."""
        self._ended += [hand_back(t.claim) for t in self._held.values() if not t.loss]
        self._held.clear()

    def forget(self, gone: Collection[tuple[int, int]]) -> set[int]:
        """Drop jobs that are no longer ours, and return their tickets."""
        numbers = {n for n, t in self._held.items() if (t.claim.id, t.claim.token) in gone}
        for number in numbers:
            logger.warning("Job %s is no longer this worker's.", self._held.pop(number).claim.id)
        return numbers

    def mark_cancelled(self, reasons: Mapping[tuple[int, int], str]) -> None:
        self.cancelled &= self._held.keys()
        for ticket in self._held.values():
            claim = ticket.claim
            if not claim.cancel and not ticket.loss and (claim.id, claim.token) in reasons:
                claim.cancel = reasons[claim.id, claim.token]
                self.cancelled.add(ticket.number)

    def blame(self, death: Death, now: float) -> None:
        for slot in death.running:
            if (ticket := self._held.pop(slot.ticket, None)) is None:
                continue
            claim, seconds = ticket.claim, now - (slot.deadline - slot.allowed)
            error: JobError
            if slot.ticket in death.overdue:
                message = f"The attempt was stopped at its time-out of {slot.allowed:g} s."
                error = Timeout(message, reason="timed_out")
            elif death.cause:
                error = WorkerLost(f"Its process ended: {death.cause}.", reason=death.cause)
            elif ticket.loss:
                self._issue(claim, now + _FOR_A_FREE_SLOT, ticket.loss, ticket.lost_after)
                continue
            else:
                self._ended.append(hand_back(claim))
                continue

            failure = describe_loss(claim.task, error, death.stack)
            if ticket.loss:
                # Merely loading its policy kills a child, so the defaults decide.
                report = AttemptReport.of_loss(ticket.loss, seconds)
                self._ended.append(Ended(claim, decide(report, claim, None)))
            elif len(death.running) > 1 and (isinstance(error, WorkerLost) or death.starved):
                report = AttemptReport.of_loss(failure, seconds, is_shared=True)
                self._ended.append(Ended(claim, decide(report, claim, None)))
            else:
                self._issue(claim, now + _FOR_A_FREE_SLOT, failure, seconds)

    def _issue(
        self, claim: Claim, start_by: float, loss: Failure | None = None, lost_after: float = 0.0
    ) -> None:
        ticket = Ticket(next(self._numbers), start_by, claim, loss, lost_after)
        self._held[ticket.number] = ticket
        self._unsent.append([ticket])
