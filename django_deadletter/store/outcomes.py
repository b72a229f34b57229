"""The one place where outcomes become transitions."""

from collections.abc import Sequence

from ..records import Ending, Outcome
from . import db, gate, letters, transitions, wakeups

_TRANSITIONS = {
    Ending.SUCCEED: transitions.SUCCEED,
    Ending.SKIP: transitions.SKIP,
    Ending.RETRY: transitions.RETRY,
    Ending.DIE: transitions.DIE,
    Ending.DEFER: transitions.DEFER,
    Ending.HAND_BACK: transitions.HAND_BACK,
    Ending.SUSPECT: transitions.SUSPECT,
}


def record(outcomes: Sequence[Outcome], lock_timeout: float | None = None) -> list[Outcome]:
    """Write outcomes in one transaction. Returns those whose claim still held."""
    if not outcomes:
        return []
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

        gate.release(done + moved[Ending.DIE], succeeded=ids[Ending.SUCCEED])
        letters.add_history(recorded)
        letters.open_for([o for o in recorded if o.ending is Ending.DIE], moved[Ending.DIE])
        letters.resolve(done)
        letters.note_retries(moved[Ending.RETRY])
        # A retry that is already due does not wait for maintenance.
        due = [o.id for o in recorded if o.ending is Ending.RETRY and not o.delay]
        transitions.apply_to_ids(transitions.PROMOTE, due)
        if due or moved[Ending.HAND_BACK] or moved[Ending.SUSPECT]:
            wakeups.send_on_commit()
    return recorded
