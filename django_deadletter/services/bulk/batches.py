"""Carry out stored decisions. Every worker calls `advance`, which keeps no state."""

from collections import Counter

from ...models import AuditEvent, BulkDecision
from ...store import audit, db
from .. import casework, dismissing
from ..exceptions import Refused
from ..plans import Plan, Receipt
from ..replay import controls, starting
from ..selection import Selection
from ..settle import effects_in_doubt, renames
from ..verdicts import Cause
from . import decisions

Action = AuditEvent.Action
# How many dead letters are named for each cause for which some were left out.
_EXAMPLES = 10


def advance() -> int:
    """
    Do one batch of the oldest unfinished decision, and return its size.

    The change, its audit subjects and the progress commit together, so a crash repeats nothing.
    """
    if (oldest := decisions.unfinished().values_list("pk", flat=True).first()) is None:
        return 0
    with db.transaction():
        row = decisions.unfinished().filter(pk=oldest)
        if (decision := row.select_for_update(skip_locked=True).first()) is None:
            return 0
        batch = decisions.remaining(decision, decisions.BATCH)
        if receipt := _carry_out(decision, batch):
            audit.add_subjects(decision.event, [verdict.letter for verdict in receipt.done])
            _note(decision, batch, receipt)
        if receipt is None or decision.reached == decision.total:
            decisions.finish(row)
    return len(batch)


def _carry_out(decision: BulkDecision, batch: Selection) -> Receipt | None:
    """Do to a batch what a request does to a small selection. None means that it was called off."""
    event, details = decision.event, decision.event.details
    match event.action:
        case Action.REPLAY:
            return starting.prepare(decision, batch)
        case Action.APPROVE | Action.PAUSE_REPLAY | Action.RESUME_REPLAY | Action.CANCEL_REPLAY:
            return controls.follow_up(event, batch)
        case Action.DISMISS | Action.RESOLVE:
            plan = dismissing.close_now(batch, event.action)
        case Action.REOPEN:
            plan = casework.reopen_now(batch)
        case Action.SETTLE if "same_as" in details:
            try:
                plan = renames.answer_now(batch, details["effect"], details["same_as"])
            except Refused:  # A deploy has brought the earlier effect back.
                return None
        case Action.SETTLE:
            name, happened = details["effect"], details["happened"]
            plan = effects_in_doubt.settle_now(batch, name, happened, by=event.actor)
        case _:
            raise ValueError(f"This release cannot carry out {event.action!r} in batches.")
    return Receipt(plan.ready, plan.blocked)


def _note(decision: BulkDecision, batch: Selection, receipt: Receipt) -> None:
    """Add what came of a batch to its decision's counts."""
    by_cause = Plan(receipt.left_out).by_cause
    left_out = {cause: [verdict.letter for verdict in some] for cause, some in by_cause.items()}
    if gone := batch.keys() - {verdict.letter for verdict in receipt.done + receipt.left_out}:
        left_out[Cause.GONE] = sorted(gone)
    for cause, ids in left_out.items():
        count, examples = decision.left_out.get(cause.value, (0, []))
        decision.left_out[cause.value] = count + len(ids), (examples + ids)[:_EXAMPLES]
    decision.reached += len(batch)
    decision.done += len(receipt.done)
    decision.tasks = Counter(decision.tasks) + Counter(verdict.task for verdict in receipt.done)
    decision.save(update_fields=["reached", "done", "tasks", "left_out"])
