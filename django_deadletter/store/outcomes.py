"""The one place where outcomes become transitions."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter

from ..core.records import Claim, Ending, Outcome
from ..models.job import TERMINAL
from . import counters, db, effects, gate, journals, transitions, waiting, wakeups
from .dead_letters import opening
from .plans import PlanWhileLarge

_TRANSITIONS = {
    Ending.SUCCEED: transitions.SUCCEED,
    Ending.SKIP: transitions.SKIP,
    Ending.DUPLICATE: transitions.SKIP_DUPLICATE,
    Ending.RETRY: transitions.RETRY,
    Ending.DIE: transitions.DIE,
    Ending.DEFER: transitions.DEFER,
    Ending.HAND_BACK: transitions.HAND_BACK,
    Ending.WAIT: transitions.WAIT,
    Ending.HOLD: transitions.HOLD,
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
_ENDS = [ending for ending, transition in _TRANSITIONS.items() if transition.target in TERMINAL]
_plan = PlanWhileLarge(db.JOB)


def record(
    outcomes: Sequence[Outcome], lock_timeout: float | None = None, *, is_claimed: bool = True
) -> list[Outcome]:
    """
    Write outcomes in one transaction. Return those whose claim still held.

    Only a cancellation can do without a claim.
    """
    if not outcomes:
        return []
    if len({outcome.id for outcome in outcomes}) < len(outcomes):
        # A job has a late outcome and a newer one. They go one by one, because only the id tells
        # which rows of a batch moved.
        return [held for outcome in outcomes for held in record([outcome], lock_timeout)]
    gate.hold_during_outages(outcomes)
    by_ending: dict[Ending, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        by_ending[outcome.ending].append(outcome)

    moved: dict[Ending, list[transitions.Moved]] = defaultdict(list)
    jobs: dict[int, transitions.Moved] = {}
    counts = counters.Counts()
    with db.transaction(lock_timeout):
        # A retry overwrites the time at which the attempt was due.
        waits = transitions.waits([outcome.id for outcome in by_ending[Ending.RETRY]])
        for ending, some in by_ending.items():
            how = _TRANSITIONS[ending] if is_claimed else transitions.CANCEL_UNCLAIMED
            moved[ending] = transitions.apply(how, _rows(ending, some))
            held = {job.id: job for job in moved[ending]}
            if len(held) < len(some):
                some[:] = [outcome for outcome in some if outcome.id in held]
            if ending is Ending.RETRY:
                for job in moved[ending]:
                    job.waited = waits[job.id]
            jobs |= held
            _count(counts, ending, some, held)

        # They stay in the order in which they ended, because a breaker counts failures in a row.
        recorded = [outcome for outcome in outcomes if outcome.id in jobs]
        gate.release(recorded, jobs)
        given_up = moved[Ending.SKIP] + moved[Ending.CANCEL] + moved[Ending.CANCEL_UNSTARTED]
        effects.restore_done([pk for outcome in recorded for pk in outcome.done_effects])
        journals.erase_secrets(moved[Ending.SUCCEED], given_up)
        opening.join_stored_groups(by_ending[Ending.DIE], jobs)
        opening.add_history(recorded)
        _keep_logs(recorded)
        opening.open_for(by_ending[Ending.DIE], moved[Ending.DIE])
        opening.resolve(moved[Ending.SUCCEED] + moved[Ending.SKIP] + moved[Ending.DUPLICATE])
        opening.note_retries(moved[Ending.RETRY])
        waiting.begin([job.id for job in moved[Ending.WAIT]])
        waiting.note_ends([job.id for each in _ENDS for job in moved[each] if job.parent])
        counters.add(counts)
        # A retry that is already due does not wait for maintenance.
        due = [outcome.id for outcome in by_ending[Ending.RETRY] if not outcome.delay]
        transitions.apply_to_ids(transitions.PROMOTE, due)
        if due or moved[Ending.HAND_BACK] or moved[Ending.HOLD] or moved[Ending.SUSPECT]:
            wakeups.send_on_commit()
    return recorded


def record_success(claim: Claim, outcome: Outcome) -> bool:
    """
    Write an atomic job's success in its handler's transaction. Return whether its claim held.

    On PostgreSQL the job's row and its counters take one statement. Roll back after any error.
    """
    if db.dialect() is not db.POSTGRES:
        return bool(record([outcome]))
    statement = f"""WITH moved AS ({transitions.apply_sql(transitions.SUCCEED, db.POSTGRES)}),
        counted AS ({counters.ADD_SQL} FROM moved)
        SELECT {_plan.size_sql}, {db.limit_idling_sql()}, * FROM moved"""
    params = {"counts": counts_of_successes([(claim, outcome)])}
    for _, *row in _plan.query(statement, params, _rows(Ending.SUCCEED, [outcome])):
        job = transitions.Moved(*row)
        gate.release_in_handler(outcome, job)
        journals.erase_secrets([job], [])
        opening.resolve([job])
        _keep_logs([outcome])
        if job.parent:  # Under REPEATABLE READ, the handler's transaction sees an old parent.
            db.after_commit(partial(waiting.note_ends, [job.id]))
        return True
    return False


def counts_of_successes(ended: Sequence[tuple[Claim, Outcome]]) -> str:
    """Return the encoded counts of successes beforehand, for a statement that writes both."""
    jobs = {
        claim.id: transitions.Moved(
            *(claim.id, "", "", "", claim.attempts, 0, False, claim.task, claim.queue),
            waited=claim.claimed_at - claim.due_at,
            age=0,
        )
        for claim, _ in ended
    }
    counts = counters.Counts()
    _count(counts, Ending.SUCCEED, [outcome for _, outcome in ended], jobs)
    return counters.encode(counts)


def _keep_logs(recorded: Sequence[Outcome]) -> None:
    """Store with its job the log of an attempt that did not fail, and so has no history row."""
    if rows := [{"id": o.id, "log": o.log} for o in recorded if o.log and not o.failure]:
        given = db.dialect().rows(id="bigint", log="text")
        db.query(
            f"UPDATE {db.JOB} SET log = v.log FROM {given} WHERE {db.by_id(db.JOB)}", rows=rows
        )


def _rows(ending: Ending, outcomes: Sequence[Outcome]) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = [{"id": o.id, "token": o.token} for o in outcomes]
    for name in _TRANSITIONS[ending].columns:
        for row, value in zip(rows, map(attrgetter(name), outcomes), strict=True):
            row[name] = value
    return rows


def _count(
    counts: counters.Counts,
    ending: Ending,
    recorded: Sequence[Outcome],
    jobs: Mapping[int, transitions.Moved],
) -> None:
    """Add to `counts` what the recorded outcomes of one ending mean for the metrics."""
    alike: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    for outcome in recorded:
        job = jobs[outcome.id]
        alike[job.task, job.queue].append(outcome)
    for (task, queue), some in alike.items():
        if ending is Ending.CANCEL_UNSTARTED:
            counts["finished", queue, "cancelled"] += len(some)
        if ending is Ending.DUPLICATE:
            counts["finished", queue, "skipped"] += len(some)
            counts["skipped", task, gate.DUPLICATE] += len(some)
        if (name := _ATTEMPTS.get(ending)) is None:
            continue
        categories = Counter([o.failure.category if o.failure else "" for o in some])
        for category, count in categories.items():
            counts["attempts", task, name, category] += count
        counts.observe(("task_wait_seconds", task, queue), [jobs[o.id].waited or 0.0 for o in some])
        if ending is not Ending.SUSPECT:
            counts.observe(("run_seconds", task), [outcome.seconds for outcome in some])
        if name in TERMINAL:
            counts["finished", queue, name] += len(some)
        if ending is Ending.SKIP:
            for outcome in some:
                counts["skipped", task, counters.reason_label(outcome.reason)] += 1
        elif ending is Ending.DIE:
            deaths = [(jobs[o.id], o.failure) for o in some if o.failure]
            for _, failure in deaths:
                reason = counters.reason_label(failure.reason)
                counts["dead_letters", task, failure.category, reason] += 1
            first_deaths = [job.age for job, _ in deaths if not job.replays]
            counts.observe(("seconds_to_dead_letter", queue), first_deaths)
