"""
Recording an ordered job's success and claiming the next job of its key, in one statement.

An ordering key runs one job at a time, so its rate is set by the round trips between two jobs. The
statement does what `outcomes.record` and a claim would do, and only in the plain case: nothing is
queued or paused, and neither job has anything else to settle. It never waits for a lock.
"""

from collections.abc import Collection, Sequence
from functools import cache

from ..core.records import Claim, Ending, Outcome
from . import counters, db, outcomes, transitions
from .connections.postgres_session import is_dedicated
from .db import JOB, KEY, POSTGRES
from .gate.rules import ordering, pause


def pass_on(
    ended: Sequence[tuple[Claim, Outcome]],
    worker: str,
    queues: Collection[str],
    limit: int,
    losses: range,
) -> dict[tuple[int, int], Claim]:
    """Return each new claim, by the id and token of the one whose success was recorded for it."""
    plain = [
        (claim, outcome)
        for claim, outcome in ended
        if claim.order_digest and outcome.ending is Ending.SUCCEED
        if not (claim.key_digest or claim.limit_digest)
    ]
    if not plain or not is_dedicated(db.connection()):
        return {}
    rows = [
        {
            "id": claim.id,
            "token": claim.token,
            "digest": claim.order_digest,
            "reason": outcome.reason,
            "result": outcome.result,
            "counts": outcomes.counts_of_success(claim, outcome),
        }
        for claim, outcome in plain
    ]
    params = transitions.claim_params(worker, limit, losses) | {"ended": db.to_json(rows)}
    statement = _statement(every_queue=not queues)
    found = db.query(statement, params, db.queue_rows(queues), db.Prepare.IF_DEDICATED)
    return {(job_id, token): Claim(*columns) for job_id, token, *columns in found}


@cache
def _statement(every_queue: bool) -> str:
    sql = POSTGRES
    texts = dict.fromkeys(("digest", "reason", "result", "counts"), "text")
    earliest = ordering.earliest_sql("v.digest", other_than="v.id")
    return f"""WITH RECURSIVE {transitions.queues_table(sql, every_queue)},
    turn AS MATERIALIZED (
        SELECT v.id AS ended_id, v.token AS ended_token, next.id AS next_id, key.id AS key_id,
            v.reason, v.result, v.counts
        FROM {sql.rows("ended", id="bigint", token="bigint", **texts)},
            {JOB} AS ended, {KEY} AS key, {JOB} AS next
        WHERE ({transitions.peek_sql(sql)}) IS NULL AND NOT EXISTS ({pause.all_in_force_sql()})
            AND {db.by_id("ended")} AND ended.token = v.token AND ended.state || '' = 'running'
            AND ended.replays = 0 AND NOT ended.has_effects
            AND {sql.matches("key.digest", "v.digest")}
            AND key.holders @> jsonb_build_array(v.id)
            AND {sql.matches("next.id", f"({earliest})")} AND next.blocked_on - key.id = 0
            AND next.key_digest || next.limit_digest || next.cancel = '' AND NOT next.is_brokered
            AND next.shared_losses BETWEEN %(fewest)s AND %(most)s
            {"" if every_queue else "AND next.queue IN (SELECT name FROM queues)"}
        ORDER BY next.priority DESC, next.id LIMIT %(limit)s {sql.skip_locked}
    ),
    succeeded AS (
        UPDATE {JOB} SET {transitions.assignments(transitions.SUCCEED, sql)}
        FROM turn AS v WHERE {sql.matches("id", "ended_id")}
    ),
    handed_on AS (
        UPDATE {KEY} SET holders = jsonb_build_array(next_id), used_at = {sql.now},
            last_job = greatest(last_job, next_id)
        FROM turn WHERE {sql.matches("id", "key_id")}
    ),
    counted AS ({counters.add_sql("counts")} FROM turn)
    UPDATE {JOB} SET {transitions.assignments(transitions.CLAIM_IN_TURN, sql)}
    FROM turn WHERE {sql.matches("id", "next_id")}
    RETURNING ended_id, ended_token, {transitions.claim_columns(sql)}"""
