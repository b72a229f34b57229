"""
Recording ordered jobs' successes and claiming the next job of each key, in one statement.

An ordering key runs one job at a time, so its rate is set by the round trips between two jobs. The
statement does what `outcomes.record` and a claim would do, and only in the plain case: nothing is
queued or paused, each key has a job waiting, and no job has anything else to settle. It takes a
whole batch or none of it, and never waits for a lock.
"""

from collections.abc import Collection, Sequence
from functools import cache

from ..core.records import Claim, Ending, Outcome
from . import counters, db, outcomes, transitions
from .connections.postgres_session import is_dedicated
from .db import JOB, KEY, POSTGRES
from .gate.rules import ordering, pause
from .picking import heads


def pass_on(
    ended: Sequence[tuple[Claim, Outcome]],
    worker: str,
    queues: Collection[str],
    limit: int,
    losses: range,
) -> list[Claim]:
    """Record every outcome and return a claim for each, or else change nothing and return none."""
    is_plain = (
        outcome.ending is Ending.SUCCEED
        and claim.order_digest
        and not (claim.key_digest or claim.limits or outcome.log)
        for claim, outcome in ended
    )
    if not (0 < len(ended) <= limit and all(is_plain) and is_dedicated(db.connection())):
        return []
    rows = [
        {
            "id": claim.id,
            "token": claim.token,
            "digest": claim.order_digest,
            "reason": outcome.reason,
            "result": outcome.result,
        }
        for claim, outcome in ended
    ]
    params = transitions.claim_params(worker) | heads.losses_params(losses) | {"limit": len(ended)}
    params |= {"ended": db.to_json(rows), "counts": outcomes.counts_of_successes(ended)}
    statement = _statement(every_queue=not queues)
    found = db.query(statement, params, db.queue_rows(queues), db.Prepare.IF_DEDICATED)
    return [Claim(*row) for row in found]


@cache
def _statement(every_queue: bool) -> str:
    sql = POSTGRES
    texts = dict.fromkeys(("digest", "reason", "result"), "text")
    earliest = ordering.earliest_sql("v.digest", other_than="v.id")
    # A held key is never pruned, so its `used_at` can wait, and its update then touches no index.
    return f"""WITH RECURSIVE {heads.queues_table(sql, every_queue)},
    locked AS MATERIALIZED (
        SELECT v.id AS ended_id, next.id AS next_id, key.id AS key_id, v.reason, v.result
        FROM {sql.rows("ended", id="bigint", token="bigint", **texts)},
            {JOB} AS ended, {KEY} AS key, {JOB} AS next
        WHERE ({heads.peek_sql(sql)}) IS NULL AND NOT EXISTS ({pause.all_in_force_sql()})
            AND {db.by_id("ended")} AND ended.token = v.token AND ended.state || '' = 'running'
            AND ended.replays = 0 AND NOT ended.has_effects
            AND (SELECT id FROM {JOB} WHERE waits_for = v.id LIMIT 1) IS NULL
            AND ended.task NOT IN ({transitions.FAILING_TASKS})
            AND {sql.matches("key.digest", "v.digest")}
            AND key.holders @> jsonb_build_array(v.id)
            AND {sql.matches("next.id", f"({earliest})")} AND next.blocked_on - key.id = 0
            AND next.key_digest || next.limits || next.cancel = '' AND NOT next.is_brokered
            AND next.{heads.FITS_LOSSES}
            {"" if every_queue else "AND next.queue IN (SELECT name FROM queues)"}
        {sql.skip_locked}
    ),
    turn AS MATERIALIZED (SELECT * FROM locked WHERE (SELECT count(*) FROM locked) = %(limit)s),
    succeeded AS (
        UPDATE {JOB} SET {transitions.assignments(transitions.SUCCEED, sql)}
        FROM turn AS v WHERE {sql.matches("id", "ended_id")}
    ),
    handed_on AS (
        UPDATE {KEY} SET holders = jsonb_build_array(next_id),
            last_job = greatest(last_job, next_id)
        FROM turn WHERE {sql.matches("id", "key_id")}
    ),
    counted AS ({counters.ADD_SQL} FROM turn LIMIT 1)
    UPDATE {JOB} SET {transitions.assignments(transitions.CLAIM_IN_TURN, sql)}
    FROM turn WHERE {sql.matches("id", "next_id")}
    RETURNING {transitions.claim_columns(sql)}"""
