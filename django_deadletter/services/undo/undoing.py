"""Decide whether dead letters may be undone, and enqueue their undo jobs."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from django.db.models import QuerySet
from django.utils.translation import gettext as _

from ...models import AuditEvent, Effect, Job
from ...models.deadletter import LetterState
from ...models.effect import HAS_BEGUN
from ...policy.definitions import find_definition
from ...store import db, journals
from ...store.dead_letters import replays, undos
from .. import auditing, plans, roles, verdicts
from ..plans import Plan, Receipt
from ..selection import Selection
from ..verdicts import Cause, Letters, Verdict
from . import approval
from .jobs import CannotUndo, UndoJob, UndoJobMaker


@dataclass
class Undoing:
    """
    What undoing one dead letter would do.

    Its verdict's `revision` is a checksum, which changes with the dead letter and with its effects.
    """

    verdict: Verdict
    # The effects that are done: those with an undo task, last first, and those that will stay.
    effects: Sequence[Effect] = ()
    kept: Sequence[Effect] = ()
    jobs: Sequence[UndoJob] = field(default=(), repr=False)
    # Which effect stands in the way, and how.
    problem: str = ""

    @property
    def why(self) -> str:
        """Why it is blocked, as a sentence, or ""."""
        if not (cause := self.verdict.cause):
            return ""
        detail = self.problem or self.verdict.detail
        return f"{cause.label} ({detail})." if detail else f"{cause.label}."

    @property
    def needs_approval(self) -> bool:
        tasks = {self.verdict.task, *(effect.undo for effect in self.effects if effect.undo)}
        return any(find_definition(task).policy.needs_approval for task in tasks)


def preview(letters: Letters, user: roles.User | None = None) -> list[Undoing]:
    """Return what undoing each dead letter would do. It only reads."""
    found = [_inspect(verdict) for verdict in verdicts.for_undo(letters)]
    taken: dict[int, int] = {}
    for each in reversed(found):
        if each.verdict.cause is None:
            first = taken.setdefault(each.effects[0].pk, each.verdict.job)
            if first != each.verdict.job:
                each.verdict.cause, each.verdict.other_job = Cause.KEY_REPEATED, first
    plan = plan_of(found)
    plans.for_user(plan.verdicts, letters, user, roles.to_replay(plan.is_bulk))
    return found


def plan_of(found: Sequence[Undoing]) -> Plan:
    return Plan([each.verdict for each in found])


def undo(selection: Selection, *, user: roles.User, reason: str) -> Receipt:
    """
    Enqueue the undo jobs of previewed dead letters, and close those as dismissed.

    One that needs a second person is left out as `AWAITS_APPROVAL`, and the request is recorded.
    """
    roles.require(user, roles.to_replay(len(selection) > 1), selection)
    reason = auditing.checked_reason(reason, selection)
    with db.transaction():
        replays.lock_open(selection)
        undos.lock_keys(letters := replays.letters(selection))
        found = preview(letters)
        for verdict in plan_of(found).verdicts:
            if verdict.revision != selection[verdict.letter]:
                verdict.cause = verdict.cause or Cause.CHANGED
        guarded = [u.verdict for u in found if u.verdict.cause is None and u.needs_approval]
        approval.check(guarded, user, reason)
        for each in found:
            if each.verdict.cause is None:
                undos.start({job.effect.pk: job.insert(each.verdict.job) for job in each.jobs})
        plan = plan_of(found)
        undos.mark_keys(replays.letters(plan.selection))
        replays.move(plan.selection, LetterState.OPEN, LetterState.DISMISSED)
        return auditing.receipt_for(AuditEvent.Action.UNDO, plan, user, reason)


def has_undo_tasks(job: Job) -> bool:
    """Return whether a job has begun an effect that has an undo task, and is not yet undone."""
    return _journal(job).filter(HAS_BEGUN, undo__isnull=False, undo_job=None).exists()


def is_undone(job: Job) -> bool:
    return _journal(job).filter(undo_job__isnull=False).exists()


def undo_jobs(job: Job) -> QuerySet[Job]:
    """Return the jobs that undo a job's effects, in the order in which they run."""
    return Job.objects.filter(pk__in=_journal(job).values("undo_job")).order_by("pk")


def _journal(job: Job) -> QuerySet[Effect]:
    return journals.of_job(job, find_definition(job.task).names)


def _inspect(verdict: Verdict) -> Undoing:
    if verdict.cause is Cause.NOT_OPEN:
        return Undoing(verdict)
    journal = list(_journal(job := Job.objects.get(pk=verdict.job)))
    begun = [e for e in journal if e.kind == Effect.Kind.EFFECT and e.has_begun]
    # One that was refused at first was performed later than its id suggests.
    begun.sort(key=lambda effect: (effect.started_at, effect.pk), reverse=True)
    done = [e for e in begun if e.state == Effect.State.DONE and not e.undo_job]
    found = Undoing(verdict, [e for e in done if e.undo], [e for e in done if not e.undo])
    facts = verdict.revision, [(e.pk, e.undo, str(e.state_changed_at)) for e in begun]
    verdict.revision = zlib.crc32(ascii(facts).encode())
    if verdict.cause:
        return found
    if doubt := next((e for e in begun if e.state == Effect.State.STARTED), None):
        verdict.cause = Cause.EFFECT_IN_DOUBT
        found.problem = _("settle %(name)r first") % {"name": doubt.name}
    elif not found.effects:
        verdict.cause = Cause.UNDONE if any(e.undo_job for e in begun) else Cause.NOTHING_TO_UNDO
    else:
        try:
            found.jobs = list(map(UndoJobMaker(job, journal).make, found.effects))
        except CannotUndo as error:
            verdict.cause, found.problem = error.cause, str(error)
    return found
