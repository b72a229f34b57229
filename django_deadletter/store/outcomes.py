"""The one place where outcomes become transitions."""

from collections.abc import Mapping, Sequence

from ..models.job import TERMINAL
from ..records import Ending, Outcome
from . import db, gate, letters, tallies, transitions, wakeups

_TRANSITIONS = {
    Ending.SUCCEED: transitions.SUCCEED,
    Ending.SKIP: transitions.SKIP,
    Ending.RETRY: transitions.RETRY,
    Ending.DIE: transitions.DIE,
    Ending.DEFER: transitions.DEFER,
    Ending.HAND_BACK: transitions.HAND_BACK,
    Ending.SUSPECT: transitions.SUSPECT,
    Ending.CANCEL: transitions.CANCEL,
    Ending.CANCEL_UNSTARTED: transitions.CANCEL_UNSTARTED,
}
# The endings that count as an attempt, by the name that metrics give them.
_ATTEMPTS = {
    Ending.SUCCEED: "succeeded",
    Ending.SKIP: "skipped",
    Ending.RETRY: "retried",
    Ending.DIE: "dead",
    Ending.SUSPECT: "suspect",
    Ending.CANCEL: "cancelled",
}


def record(outcomes: Sequence[Outcome], lock_timeout: float | None = None) -> list[Outcome]:
    """Write outcomes in one transaction. Returns those whose claim still held."""
    if not outcomes:
        return []
    gate.spare_while_broken(outcomes)
    rows: dict[Ending, list[dict[str, object]]] = {ending: [] for ending in Ending}
    for outcome in outcomes:
        row: dict[str, object] = {"id": outcome.id, "token": outcome.token}
        for name in _TRANSITIONS[outcome.ending].columns:
            row[name] = getattr(outcome, name)
        rows[outcome.ending].append(row)

    with db.transaction(lock_timeout):
        moved = {ending: transitions.apply(_TRANSITIONS[ending], rows[ending]) for ending in Ending}
        ids = {ending: {job.id for job in jobs} for ending, jobs in moved.items()}
        recorded = [outcome for outcome in outcomes if outcome.id in ids[outcome.ending]]
        done = moved[Ending.SUCCEED] + moved[Ending.SKIP]

        jobs = {job.id: job for some in moved.values() for job in some}
        gate.release(recorded, jobs)
        letters.add_history(recorded)
        letters.open_for([o for o in recorded if o.ending is Ending.DIE], moved[Ending.DIE])
        letters.resolve(done)
        letters.note_retries(moved[Ending.RETRY])
        tallies.add(_count(recorded, jobs))
        # A retry that is already due does not wait for maintenance.
        due = [o.id for o in recorded if o.ending is Ending.RETRY and not o.delay]
        transitions.apply_to_ids(transitions.PROMOTE, due)
        if due or moved[Ending.HAND_BACK] or moved[Ending.SUSPECT]:
            wakeups.send_on_commit()
    return recorded


def _count(recorded: Sequence[Outcome], jobs: Mapping[int, transitions.Moved]) -> tallies.Counts:
    counts = tallies.Counts()
    for outcome in recorded:
        if outcome.ending is Ending.CANCEL_UNSTARTED:
            counts["finished", jobs[outcome.id].queue, "cancelled"] += 1
        if (name := _ATTEMPTS.get(outcome.ending)) is None:
            continue
        job, failure = jobs[outcome.id], outcome.failure
        counts["attempts", job.task, name, failure.category if failure else ""] += 1
        counts.observe("wait_seconds", job.queue, job.waited or 0.0)
        if outcome.ending is not Ending.SUSPECT:
            counts.observe("run_seconds", job.task, outcome.seconds)
        if name in TERMINAL:
            counts["finished", job.queue, name] += 1
        if outcome.ending is Ending.SKIP:
            counts["skipped", job.task, tallies.reason_label(outcome.reason)] += 1
        elif outcome.ending is Ending.DIE and failure:
            reason = tallies.reason_label(failure.reason)
            counts["dead_letters", job.task, failure.category, reason] += 1
            if not job.replays:
                counts.observe("seconds_to_dead_letter", job.queue, job.age)
    return counts
