"""The jobs that a supervisor holds, from their claim until they have an outcome."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

from msgspec.structs import replace

from ..core.records import Claim
from ..errors import JobError, Timeout, WorkerLost
from ..execution.endings import AttemptReport, decide
from ..execution.failures import describe_loss
from ..execution.logs import logger
from .channels import Assignment, AssignmentChannel, ChildReport
from .children import ChildExit
from .database_thread import ClaimId
from .writing import EndedAttempt, hand_back

# How long an assignment may wait for a slot. Other workers soon want a job that is claimed ahead.
_START_WITHIN = 1.0
_START_AHEAD_WITHIN = 0.1
# This covers the moment between a child's write to its slot table and the supervisor's seeing it.
_MARGIN = 0.005
# Jobs claimed ahead travel together, but each slot gets several bundles, to share out the work.
_LARGEST_BUNDLE = 32
_BUNDLES_PER_SLOT = 4


class InFlight:
    """Gives each claimed job an assignment, and collects the attempts that have ended."""

    def __init__(self, channel: AssignmentChannel) -> None:
        self._channel = channel
        self._assignments: dict[int, Assignment] = {}
        self._unsent: deque[list[Assignment]] = deque()
        # The numbers of the assignments whose handlers have to be stopped.
        self.cancelled: set[int] = set()
        self._numbers = count(1)
        self._ended: list[EndedAttempt] = []

    def __len__(self) -> int:
        return len(self._assignments)

    def take_ended(self) -> list[EndedAttempt]:
        ended, self._ended = self._ended, []
        return ended

    def claims(self) -> set[ClaimId]:
        return {(job.claim.id, job.claim.token) for job in self._assignments.values()}

    def claim_of(self, number: int) -> Claim | None:
        return job.claim if (job := self._assignments.get(number)) else None

    def keyed(self) -> set[int]:
        """Return the numbers of the assignments that run a job which holds a key."""
        return {
            job.number for job in self._assignments.values() if job.claim.key_scope and not job.loss
        }

    def dispatch(self, claims: Sequence[Claim], slots: int, now: float, not_after: float) -> None:
        """Assign new claims: one to each free slot, and the rest in bundles. `send` sends them."""
        free = max(slots - len(self._assignments), 0)
        for claim in claims[:free]:
            self._assign(
                Assignment(next(self._numbers), min(now + _START_WITHIN, not_after), claim)
            )
        start_by = min(now + _START_AHEAD_WITHIN, not_after)
        ahead = [Assignment(next(self._numbers), start_by, claim) for claim in claims[free:]]
        self._assignments.update((job.number, job) for job in ahead)
        size = min(len(ahead) // (slots * _BUNDLES_PER_SLOT) or 1, _LARGEST_BUNDLE)
        self._unsent += (ahead[start : start + size] for start in range(0, len(ahead), size))

    def send(self) -> None:
        """Send as many waiting bundles as the channel has room for."""
        while self._unsent:
            bundle = [job for job in self._unsent.popleft() if job.number in self._assignments]
            sent = self._channel.offer(bundle) if bundle else 0
            if rest := bundle[sent:]:
                self._unsent.appendleft(rest)
                if not sent:
                    return

    def collect_outcomes(self, reports: Iterable[ChildReport]) -> None:
        for report in reports:
            if report.outcome and (job := self._assignments.pop(report.assignment, None)):
                self._ended.append(EndedAttempt(job.claim, report.outcome))

    def take_back_unstarted(self, announced: Collection[int], now: float) -> bool:
        """
        Take back what no slot started in time, and return whether there was any.

        Read `now` before reading the slot tables.
        """
        expired = now - _MARGIN
        late = [job for job in self._assignments.values() if job.start_by < expired]
        unstarted = [job for job in late if job.number not in announced]
        for job in unstarted:
            del self._assignments[job.number]
            if job.loss:
                self._reassign(job, now)
            else:
                self._ended.append(hand_back(job.claim))
        return bool(unstarted)

    def take_back_all(self) -> None:
        """Hand back every job, once no child is left. An undecided loss is left for the reaper."""
        self._ended += [hand_back(job.claim) for job in self._assignments.values() if not job.loss]
        self._assignments.clear()

    def forget(self, gone: Collection[ClaimId], recording: Collection[int]) -> set[int]:
        """
        Drop the jobs that are no longer this worker's, and return their assignments' numbers.

        Those that a child is `recording` stay: it may have ended them itself, and it will report.
        """
        numbers = set()
        for job in list(self._assignments.values()):
            if (job.claim.id, job.claim.token) in gone and job.number not in recording:
                logger.warning("Job %s is no longer this worker's.", job.claim.id)
                del self._assignments[job.number]
                numbers.add(job.number)
        return numbers

    def mark_cancelled(self, reasons: Mapping[ClaimId, str]) -> None:
        self.cancelled &= self._assignments.keys()
        for job in self._assignments.values():
            claim = job.claim
            if not claim.cancel and not job.loss and (claim.id, claim.token) in reasons:
                claim.cancel = reasons[claim.id, claim.token]
                self.cancelled.add(job.number)

    def handle_exit(self, child: ChildExit, now: float) -> None:
        """
        Deal with the jobs that a child was running when it ended.

        After a crash or a time-out, another child applies the task's retry policy, because that
        may run the project's code.
        """
        stopped = (self.claim_of(number) for number in child.overdue)
        cancelled = next((claim.id for claim in stopped if claim and claim.cancel), None)
        for slot in child.running:
            if (job := self._assignments.pop(slot.assignment, None)) is None:
                continue
            claim, seconds = job.claim, now - (slot.deadline - slot.allowed)
            error: JobError
            if slot.assignment in child.overdue:
                message = f"The attempt was stopped at its time-out of {slot.allowed:g} s."
                error = Timeout(message, reason="timed_out")
            elif child.cause:
                error = WorkerLost(f"Its process ended: {child.cause}.", reason=child.cause)
            elif job.loss:
                self._reassign(job, now)
                continue
            elif cancelled:
                message = f"Its process was stopped, because job {cancelled} in it was cancelled."
                error = WorkerLost(message, reason=f"process stopped to cancel job {cancelled}")
            else:
                self._ended.append(hand_back(claim))
                continue

            failure = describe_loss(claim.task, error, child.stack)
            log = child.logs.get(slot.assignment, "")
            if job.loss:
                # Merely loading the task's policy kills a child, so the defaults decide.
                report = replace(AttemptReport.of_loss(job.loss, seconds), log=job.lost_log)
                self._ended.append(EndedAttempt(claim, decide(report, claim, None)))
            elif len(child.running) > 1 and (isinstance(error, WorkerLost) or child.starved):
                # Any of the child's jobs may have been the cause.
                report = replace(AttemptReport.of_loss(failure, seconds, is_shared=True), log=log)
                self._ended.append(EndedAttempt(claim, decide(report, claim, None)))
            else:
                self._reassign(replace(job, loss=failure, lost_after=seconds, lost_log=log), now)

    def _reassign(self, job: Assignment, now: float) -> None:
        self._assign(replace(job, number=next(self._numbers), start_by=now + _START_WITHIN))

    def _assign(self, job: Assignment) -> None:
        self._assignments[job.number] = job
        self._unsent.append([job])
