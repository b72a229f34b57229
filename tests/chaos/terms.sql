-- The words that rules.sql uses. Times are seconds on the machine's true clock.
SET jit = off;
DROP TABLE IF EXISTS pg_temp.job, pg_temp.failure, pg_temp.run, pg_temp.lapse, pg_temp.tally,
    pg_temp.with_effects, pg_temp.seen, pg_temp.sent;

CREATE TEMP TABLE with_effects AS
SELECT unnest(ARRAY[
    'charge', 'mail', 'parcel', 'payout', 'booking', 'transfer', 'bill', 'notice'
]) AS task;

-- A job with what was planned for it. Follow-ups, which atomic jobs enqueue, and the members of
-- gathers have no plan.
CREATE TEMP TABLE job AS
SELECT j.id, split_part(j.task, '.', 4) AS task, p.ref, p.key, j.parent,
    coalesce(p.flaw, j.payload::jsonb -> 'kwargs' ->> 'flaw', '') AS flaw,
    j.queue, j.state, j.reason, j.attempts, j.replays, j.duplicate_of,
    nullif(j.result, '')::jsonb AS result, l.id AS letter, l.state AS letter_state,
    date_part('epoch', j.attempted_at) AS claimed, date_part('epoch', j.finished_at) AS finished,
    date_part('epoch', l.state_changed_at) AS closed
FROM django_deadletter_job j
LEFT JOIN chaos.plan p ON p.job_id = j.id
LEFT JOIN django_deadletter_deadletter l ON l.job_id = j.id;

-- An attempt that did not succeed. `cause` is what went wrong, also where that left a doubt.
CREATE TEMP TABLE failure AS
SELECT job_id, number, outcome, category, worker,
    category IN ('effect_changed', 'key_conflict') AS is_stopped,
    regexp_replace(reason, '^effect \S+ in doubt( after )?', '') AS cause,
    date_part('epoch', started_at) AS claimed, date_part('epoch', finished_at) AS finished
FROM django_deadletter_attempt;

-- A call of a handler, for as long as its lease was valid: until it returned or was reaped. One
-- that was killed is only known to have run at its start. One that began after it was reaped is
-- left out. "Reaped only after its lease" sees to it that this excuses nothing else.
CREATE TEMP TABLE run AS
SELECT m.job_id, m.attempt, m.began, m.ended IS NOT NULL AS returned,
    least(coalesce(m.ended, m.began), f.finished) AS ended
FROM (SELECT job_id, attempt, began, max(ended) AS ended FROM chaos.mark GROUP BY 1, 2, 3) m
LEFT JOIN failure f ON (f.job_id, f.number, f.cause) = (m.job_id, m.attempt, 'lease_ended')
WHERE f.finished IS NULL OR m.began < f.finished;

-- A time in which a worker had no lease, by the heartbeats that reached the database.
CREATE TEMP TABLE lapse AS
SELECT * FROM (
    SELECT worker, date_part('epoch', good_until) AS began,
        coalesce(date_part('epoch', lead(seen_at) OVER w), 'infinity') AS ended
    FROM chaos.beat WINDOW w AS (PARTITION BY worker ORDER BY seen_at)
) gaps WHERE began < ended
-- One that was asked to stop gives its lease up, and leaves a loss that no child has judged.
UNION ALL SELECT worker, greatest(began, date_part('epoch', max(seen_at))), 'infinity'
FROM chaos.beat JOIN chaos.drained ON supervisor::text = split_part(worker, ':', 2)
GROUP BY worker, began;

-- What a step or a wait gave a handler, and when it first did.
CREATE TEMP TABLE seen AS SELECT job_id, name, value, min(at) AS at FROM chaos.seen GROUP BY 1, 2, 3;

-- An event that its sender was told is the first, and a time by which it had committed.
CREATE TEMP TABLE sent AS
SELECT key, ref::text AS value, seen.at
FROM chaos.step JOIN job ON id = job_id LEFT JOIN seen USING (job_id, name, value)
WHERE name = 'send' AND value = 'first';

CREATE TEMP TABLE tally AS
SELECT entry ->> 0 AS name, entry - 0 - (-1) AS labels, (entry ->> -1)::float8 AS amount
FROM django_deadletter_tally, jsonb_array_elements(counts::jsonb) AS entry;

ANALYZE job, failure, run, lapse, seen, sent, tally, chaos.step;
