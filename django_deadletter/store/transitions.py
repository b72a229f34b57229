"""Every change of a job's state. Each is one guarded write, and none is defined elsewhere."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import starmap
from typing import Any

from msgspec import Struct

from ..core.records import Claim
from ..models.job import A_PERSON, OWN_SOURCE, TERMINAL, JobState
from ..payloads.encryption import readable_copy_sql
from . import db
from .db import EFFECT, JOB, KEY, Dialect, Prepare


@dataclass(frozen=True, eq=False)
class Transition:
    source: JobState | tuple[JobState, ...]
    target: JobState
    # SQL assignments, besides the state and its times. `v` is the row that the caller gives for
    # each job, and `assignments` defines each `{name}`.
    changes: str

    @cached_property
    def sources_sql(self) -> str:
        """The states that it leaves, as a list for `IN`."""
        sources = self.source if isinstance(self.source, tuple) else [self.source]
        return "(" + ", ".join(f"'{state}'" for state in sources) + ")"

    @cached_property
    def columns(self) -> dict[str, str]:
        """The names and types of the columns of `v` that the assignments use."""
        used = re.findall(r"\bv\.(\w+)", assignments(self, db.POSTGRES))
        return {name: _COLUMN_TYPES[name] for name in used}


S = JobState

# A scheduled job has become due.
PROMOTE = Transition(S.SCHEDULED, S.QUEUED, "")
# A person makes a scheduled job due.
RUN_NOW = Transition(S.SCHEDULED, S.QUEUED, "run_at = {now}")
# A new request has moved the time of a debounced job that was due.
PUT_OFF = Transition(S.QUEUED, S.SCHEDULED, "")
PUT_OFF_BLOCKED = Transition(S.BLOCKED, S.SCHEDULED, "blocked_on = NULL, reason = '', {end_hold}")
# A periodic task's tick is recorded without being run.
SKIP_TICK = Transition(S.QUEUED, S.SKIPPED, "reason = v.reason")

# A worker takes the job, and an attempt begins.
CLAIM = Transition(S.QUEUED, S.RUNNING, "{claim}")
# A worker takes a job whose ordering key it has just freed. The job has then passed the gate.
CLAIM_IN_TURN = Transition(S.BLOCKED, S.RUNNING, "{claim}, blocked_on = NULL, unique_digest = NULL")
# A person takes a waiting job that may have to end as a dead letter. The same transaction ends it.
CLAIM_TO_CANCEL = Transition(
    (S.SCHEDULED, S.BLOCKED, S.WAITING, S.QUEUED),
    S.RUNNING,
    "{claim}, blocked_on = NULL, waits_in = NULL, waits_for = NULL",
)
# Another system's worker has the job's message, perhaps before the job is due here.
DELIVER = Transition(
    (S.SCHEDULED, S.QUEUED),
    S.RUNNING,
    "{claim}, sent_at = NULL, {due_now}",
)

# The gate refuses a claimed job.
BLOCK = Transition(S.RUNNING, S.BLOCKED, "{undo_claim}, {rewind_window}, {block}")
# The gate blocks a queued job that it would refuse, to save the claim.
BLOCK_BACKLOG = Transition(S.QUEUED, S.BLOCKED, "{stop_window}, {block}")
# The key that the job was blocked on has room for it.
UNBLOCK = Transition(S.BLOCKED, S.QUEUED, "blocked_on = NULL, reason = '', {end_hold}")

# The handler has come to a wait. Neither this attempt nor earlier failures count afterwards.
WAIT = Transition(
    S.RUNNING,
    S.WAITING,
    """token = NULL, attempts = attempts - 1, waits_in = v.entry, {deadline},
       budget = '', window_used = 0, window_since = NULL, expires_at = NULL""",
)
# An undo job waits for the one before it.
WAIT_IN_LINE = Transition(S.QUEUED, S.WAITING, "waits_for = v.other")
# The wait may be over, so the handler runs again.
WAKE = Transition(S.WAITING, S.QUEUED, "waits_in = NULL, waits_for = NULL, {due_now}")

# The handler returned. The token stays, so that a worker can tell this from a job that it lost.
SUCCEED = Transition(S.RUNNING, S.SUCCEEDED, "reason = v.reason, result = v.result")
# The handler skipped the job, or a best-effort job failed for the last time.
SKIP = Transition(S.RUNNING, S.SKIPPED, "token = NULL, reason = v.reason")
# Another job has already succeeded with the idempotency key.
SKIP_DUPLICATE = Transition(
    S.RUNNING, S.SKIPPED, "{undo_claim}, reason = v.reason, duplicate_of = v.original"
)
# The attempt failed, and another one follows after a delay.
RETRY = Transition(
    S.RUNNING, S.SCHEDULED, "token = NULL, reason = v.reason, {delay}, budget = v.budget"
)
# This worker cannot run the job, so it waits for another. The attempt does not count.
DEFER = Transition(S.RUNNING, S.SCHEDULED, "{undo_claim}, reason = v.reason, {delay}")
# The job goes back to its queue as if it had not been claimed.
HAND_BACK = Transition(S.RUNNING, S.QUEUED, "{undo_claim}, {rewind_window}")
# It failed during an outage. The gate holds it as a retry, which it tells by the budget.
HOLD = Transition(
    S.RUNNING,
    S.QUEUED,
    "{undo_claim}, {rewind_window}, budget = coalesce(nullif(budget, ''), '{{}}')",
)
# A process died while it ran several jobs, and this one may be the cause.
SUSPECT = Transition(
    S.RUNNING, S.QUEUED, "token = NULL, {rewind_window}, shared_losses = shared_losses + 1"
)
# The job has failed for good, and gets a dead letter.
DIE = Transition(S.RUNNING, S.DEAD, "token = NULL, reason = v.reason, overrides = ''")
# A person stopped the job while it ran.
CANCEL = Transition(S.RUNNING, S.CANCELLED, "token = NULL, reason = v.reason")
# A person stopped the job before its handler began.
CANCEL_UNSTARTED = Transition(S.RUNNING, S.CANCELLED, "{undo_claim}, reason = v.reason")
# A person stopped a job that no worker has.
CANCEL_UNCLAIMED = Transition(
    CLAIM_TO_CANCEL.source,
    S.CANCELLED,
    "reason = v.reason, blocked_on = NULL, waits_in = NULL, waits_for = NULL",
)

# A replay queues a dead job. `shared_losses` stays, so one that kills workers still runs alone.
REPLAY = Transition(
    S.DEAD,
    S.QUEUED,
    """replays = replays + 1, finished_at = NULL, run_at = {now}, reason = '',
       budget = '', window_used = 0, window_since = NULL, expires_at = NULL""",
)

_COLUMN_TYPES = {
    "reason": "text",
    "result": "text",
    "budget": "text",
    "delay": "float8",
    "key_id": "bigint",
    "entry": "bigint",
    "other": "bigint",
    "expiry": "float8",
    "original": "bigint",
}
# Payloads up to this size travel with the claim, which then still fits in one datagram.
INLINE_BYTES = 8192
# A success of one of these tasks has to be reported to its breaker.
FAILING_TASKS = f"SELECT task FROM {KEY} WHERE failures > 0 AND kind = 'outage'"


@cache
def assignments(transition: Transition, sql: Dialect) -> str:
    """Return the SET clause of a transition."""
    now = sql.now
    own = transition.changes.format(
        now=now,
        claim=f"""attempts = attempts + 1, worker = %(worker)s, token = %(token)s, reason = '',
            attempted_at = {now}, started_at = coalesce(started_at, {now}),
            window_since = coalesce(window_since, {now})""",
        undo_claim="""token = NULL, attempts = attempts - 1,
            started_at = CASE WHEN attempts > 1 OR has_effects THEN started_at END,
            attempted_at = CASE WHEN attempts > 1 OR has_effects THEN attempted_at END""",
        # The retry window stops until the next claim: where it is, or where it was at this claim.
        stop_window=f"""window_used = window_used + coalesce({sql.age("window_since")}, 0),
            window_since = NULL""",
        rewind_window=f"window_used = window_used + {_window_at_claim(sql)}, window_since = NULL",
        block="""reason = v.reason, blocked_on = v.key_id,
            expires_at = coalesce(expires_at, v.expiry)""",
        due_now=f"run_at = CASE WHEN run_at < {now} THEN run_at ELSE {now} END",
        deadline=f"""run_at = coalesce(
            (SELECT {sql.from_epoch("due_at")} FROM {EFFECT} WHERE id = v.entry), {now})""",
        # A window that ran on while the job was held stands still again, unless it has ended.
        end_hold=f"""expires_at = CASE WHEN expires_at <= {sql.epoch(now)} THEN expires_at END,
            window_used = window_used
                + CASE WHEN expires_at IS NULL THEN 0 ELSE {sql.age("state_changed_at")} END""",
        # A job that was cancelled meanwhile comes back at once, to be ended.
        delay=f"run_at = CASE WHEN cancel = '' THEN {sql.after('v.delay')} ELSE {now} END",
    )
    changes = [f"state = '{transition.target}', state_changed_at = {now}", own]
    if transition.target in TERMINAL:
        changes.append(f"finished_at = {now}, unique_digest = NULL, cancel = ''")
        if transition.target != S.DEAD:  # Only a dead job can run again and need its secrets.
            changes.append(
                f"""secrets = '', original_secrets = '', checkpoint = '',
                    metadata = {readable_copy_sql("metadata")}, envelope = NULL"""
            )
    return ", ".join(filter(None, changes))


class Moved(Struct, gc=False):
    """A job that a transition has changed, as it is afterwards."""

    id: int
    key_digest: str
    order_digest: str
    limit_digest: str
    attempts: int
    replays: int
    has_effects: bool | int
    task: str
    queue: str
    # Seconds from when it was due to its last claim and, if it has died, since it was enqueued.
    waited: float | None
    age: float
    limits: str = ""
    # The job that enqueued it. Another job can wait for it only if it has one.
    parent: int | None = None
    # Whether its task has failed since its last success, and whether the job was enqueued here,
    # which is not read for a success.
    is_failing: bool | int = False
    is_own: bool | int = True


def apply(transition: Transition, rows: Sequence[Any]) -> list[Moved]:
    """
    Move the jobs that are still in the expected state, and return those that moved.

    Each row has an `id`, the transition's columns and, to leave `running`, the claim's `token`.
    """
    if not rows:
        return []
    statement = apply_sql(transition, db.dialect())
    return list(starmap(Moved, db.query(statement, rows=rows, prepare=Prepare.IF_DEDICATED)))


def apply_to_ids(transition: Transition, ids: Iterable[int]) -> list[Moved]:
    return apply(transition, [{"id": job_id} for job_id in ids])


@cache
def apply_sql(transition: Transition, sql: Dialect) -> str:
    """Return the statement of `apply`."""
    fenced = transition.source == S.RUNNING
    is_outcome = fenced or transition is CANCEL_UNCLAIMED
    # `|| ''` keeps the planner off the state's partial index, which it believes to be empty.
    return f"""
        UPDATE {JOB} SET {assignments(transition, sql)}
        FROM {sql.rows(id="bigint", token="bigint", **transition.columns)}
        WHERE {db.by_id(JOB)} AND state || '' IN {transition.sources_sql}
            {f"AND {JOB}.token = v.token" if fenced else ""}
        RETURNING {JOB}.id, key_digest, order_digest, limit_digest, attempts, replays,
            has_effects, task, queue,
            {_waited(sql)},
            {sql.age("enqueued_at") if transition.target == S.DEAD else 0},
            limits, parent, {f"task IN ({FAILING_TASKS})" if is_outcome else "false"}
            {"" if transition is SUCCEED else f", source = '{OWN_SOURCE}'"}
    """


def waits(job_ids: Sequence[int]) -> dict[int, float]:
    """Return for each of these running jobs the seconds from when it was due to its claim."""
    if not job_ids:
        return {}
    sql = db.dialect()
    statement = f"""SELECT v.id, {_waited(sql)}
        FROM {sql.rows(id="bigint")}, {JOB} WHERE {db.by_id(JOB)}"""
    return dict(db.query(statement, rows=[{"id": job_id} for job_id in job_ids]))


def _waited(sql: Dialect) -> str:
    return f"{sql.epoch('attempted_at')} - {sql.epoch('run_at')}"


def _window_at_claim(sql: Dialect) -> str:
    return f"({sql.epoch('attempted_at')} - {sql.epoch('window_since')})"


def claim_params(worker: str) -> dict[str, Any]:
    """Return the parameters of a transition that claims."""
    return {"worker": worker, "token": secrets.randbits(62)}


def claim_sql(sql: Dialect, ids: str) -> str:
    """Return the statement that claims the queued and locked jobs which the query `ids` selects."""
    return f"""UPDATE {JOB} SET {assignments(CLAIM, sql)} WHERE id {sql.among(ids)}
        RETURNING {claim_columns(sql)}"""


def claim_by_id(
    job_id: int, how: Transition = CLAIM_TO_CANCEL, worker: str = A_PERSON
) -> list[Claim]:
    """Claim one job if it is in a source state of `how`. Return its claim, or none."""
    sql = db.dialect()
    rows = db.query(
        f"""UPDATE {JOB} SET {assignments(how, sql)} WHERE id = %(id)s
            AND state IN {how.sources_sql} RETURNING {claim_columns(sql)}""",
        {"id": job_id, **claim_params(worker)},
    )
    return [Claim(*row) for row in rows]


def claim_columns(sql: Dialect) -> str:
    """Return the columns that make a `Claim`, in the order of its fields."""
    size = " + ".join(map(sql.size, ("payload", "metadata", "checkpoint", "secrets")))
    is_small = f"{size} <= {INLINE_BYTES}"
    return f"""id, token, task, backend, queue, priority, attempts, worker, shared_losses, budget,
        window_used + {_window_at_claim(sql)},
        {sql.epoch("enqueued_at")}, {sql.epoch("scheduled_at")}, {sql.epoch("run_at")},
        {sql.epoch("started_at")}, {sql.epoch("attempted_at")},
        key_digest, key_scope, version, has_effects, overrides, order_digest, limit_digest, limits,
        unique_digest IS NOT NULL, cancel, original_payload <> '', is_brokered,
        coalesce(expires_at <= {sql.epoch(sql.now)}, false),
        CASE WHEN {is_small} THEN payload END, CASE WHEN {is_small} THEN metadata END,
        CASE WHEN {is_small} THEN checkpoint END, CASE WHEN {is_small} THEN secrets END"""
