-- Each rule selects what breaks it. The tables without a prefix are made in terms.sql.

-- rule: no job lost
SELECT p.job_id, job.task FROM chaos.plan p FULL JOIN job ON job.id = p.job_id
WHERE (job.task = p.task OR p.task IS NULL AND job.task IN ('follow_up', 'member')) IS NOT TRUE;

-- rule: nothing stuck
SELECT 'job' AS what, id, state || ' ' || reason AS state FROM job WHERE finished IS NULL
UNION ALL SELECT 'dead letter of job', id, letter_state FROM job
    WHERE letter_state IN ('open', 'replaying')
UNION ALL SELECT 'replay', id, state FROM django_deadletter_replay WHERE finished_at IS NULL
UNION ALL SELECT 'key', id, holders::text FROM django_deadletter_key WHERE holders <> '[]'
UNION ALL SELECT 'effect', id, state FROM django_deadletter_effect WHERE state = 'started';

-- rule: every job ends as planned
-- Of duplicates, one succeeds. The others are skipped for it, or died before it and are dismissed.
SELECT job.id, job.task, job.flaw, job.state, job.reason, job.letter_state FROM job
LEFT JOIN (
    SELECT ref, min(id) AS id FROM job WHERE state = 'succeeded' GROUP BY ref
) winner USING (ref)
WHERE (CASE
    WHEN flaw IN ('hopeless', 'hangs', 'kills_child', 'kills_worker') THEN state = 'dead'
    WHEN flaw = 'skips' THEN (state, reason) = ('skipped', 'skips')
    WHEN winner.id <> job.id THEN state = 'dead' OR (state, duplicate_of) = ('skipped', winner.id)
    ELSE state = 'succeeded'
END AND coalesce(letter_state, '') = CASE
    WHEN state = 'dead' THEN 'dismissed' WHEN replays > 0 THEN 'resolved' ELSE ''
END) IS NOT TRUE;

-- rule: a success is the last attempt's own
SELECT id, attempts, result FROM job
LEFT JOIN (SELECT DISTINCT job_id, attempt FROM run WHERE returned) r
    ON (r.job_id, r.attempt) = (id, attempts)
WHERE state = 'succeeded' AND (
    r.job_id IS NULL OR (result ->> 1)::int IS DISTINCT FROM attempts OR (result ->> 0)::int <> ref
);

-- rule: every other attempt is in the history
SELECT id, state, attempts, failures FROM job
LEFT JOIN (
    SELECT job_id AS id, count(*) AS failures, max(number) AS last FROM failure GROUP BY 1
) f USING (id),
LATERAL (SELECT attempts - (state = 'succeeded' OR reason = 'skips')::int AS expected) e
WHERE finished IS NOT NULL AND (coalesce(failures, 0), coalesce(last, 0)) <> (expected, expected);

-- rule: every effect once
SELECT task, ref, coalesce(times, 0) AS times
FROM (
    SELECT task, ref FROM chaos.plan WHERE task IN (SELECT task FROM with_effects)
    UNION SELECT 'fee', ref FROM chaos.plan WHERE task = 'payout'
) p
FULL JOIN (SELECT task, ref, count(*) AS times FROM chaos.done GROUP BY 1, 2) d USING (task, ref)
WHERE times IS DISTINCT FROM 1 OR p.ref IS NULL;

-- rule: a start is durable before its call
SELECT key, called FROM (
    SELECT key, called, row_number() OVER (PARTITION BY key ORDER BY called) AS calls
    FROM chaos.call WHERE went_on IS NULL
) c LEFT JOIN (
    SELECT key, at, row_number() OVER (PARTITION BY key ORDER BY at) AS calls
    FROM chaos.entry WHERE state = 'started' AND is_durable
) e USING (key, calls)
WHERE at IS NULL OR at > called;

-- rule: done is committed before the handler goes on
-- That commit does not wait for the disk, so only a crash of PostgreSQL just then may lose it.
SELECT key, went_on FROM chaos.call c WHERE went_on IS NOT NULL
    AND NOT EXISTS (SELECT FROM chaos.entry e WHERE e.key = c.key AND state = 'done' AND at < went_on)
    AND NOT EXISTS (SELECT FROM chaos.crash WHERE ended > called AND began < went_on + 2);

-- rule: no success for another amount
-- The `key` of a bill is its amount.
SELECT id, state, key, amount FROM job JOIN chaos.done USING (task, ref)
WHERE task = 'bill' AND state IN ('succeeded', 'skipped') AND amount IS DISTINCT FROM key;

-- rule: every atomic write once
SELECT id, state, writes, follow_ups FROM (SELECT * FROM job WHERE task = 'atomic') job
FULL JOIN (SELECT ref, count(*) AS writes FROM chaos.write GROUP BY 1) w USING (ref)
FULL JOIN (
    SELECT (result ->> 0)::int AS ref, count(*) AS follow_ups FROM job
    WHERE task = 'follow_up' GROUP BY 1
) f USING (ref),
LATERAL (SELECT (state IS NOT DISTINCT FROM 'succeeded')::int AS expected) e
WHERE (coalesce(writes, 0), coalesce(follow_ups, 0)) <> (expected, expected);

-- rule: no step twice
-- The step "after" is rolled back in a job that does not succeed.
SELECT id, name, state, coalesce(times, 0) AS times FROM (
    SELECT id, name, state, (name <> 'after' OR state = 'succeeded')::int AS expected
    FROM job, unnest(ARRAY['before', 'send', 'after']) AS name
    WHERE task IN ('stepper', 'sleeper', 'sender', 'waiter', 'gatherer', 'member')
        AND (name <> 'send' OR task = 'sender')
) planned
FULL JOIN (SELECT job_id AS id, name, count(*) AS times FROM chaos.step GROUP BY 1, 2) s
    USING (id, name)
WHERE coalesce(times, 0) IS DISTINCT FROM expected;

-- rule: every run gets the same from a step or a wait
SELECT job_id, name, array_agg(DISTINCT value) AS got FROM (
    SELECT job_id, name, value FROM seen UNION ALL SELECT job_id, name, value FROM chaos.step
) given GROUP BY 1, 2 HAVING count(DISTINCT coalesce(value, '')) > 1;

-- rule: no lost wake-up
-- Every sleep ends, every event is sent and every member ends, so each wait has to be passed. An
-- event that committed before the deadline wins.
SELECT id, task, state, seen.value FROM job
LEFT JOIN seen ON job_id = id AND name IN ('nap', 'event', 'members')
LEFT JOIN chaos.step before ON (before.job_id, before.name) = (id, 'before')
LEFT JOIN sent USING (key)
WHERE (task IN ('sleeper', 'waiter', 'gatherer') OR flaw IN ('late', 'gathers')) AND (
    seen.value IS NULL OR seen.value = 'expired' AND (
        flaw <> 'impatient' OR sent.at < before.at + {NAP}
    )
);

-- rule: no wait ends before its time
SELECT job_id, seen.name, seen.at - before.at AS seconds
FROM seen JOIN chaos.step before USING (job_id)
WHERE seen.value IN ('over', 'expired') AND before.name = 'before' AND seen.at < before.at + {NAP};

-- rule: the first event wins
SELECT 'firsts of key' AS what, key AS id, count(value)::text AS value
FROM (SELECT DISTINCT key FROM job WHERE task = 'sender') keys LEFT JOIN sent USING (key)
GROUP BY key HAVING count(value) <> 1
UNION ALL SELECT 'value of job', id, seen.value
FROM seen JOIN job ON id = job_id LEFT JOIN sent USING (key)
WHERE name = 'event' AND seen.value <> 'expired' AND seen.value IS DISTINCT FROM sent.value;

-- rule: no parent goes on early
-- A dead member holds it until its dead letter is closed. Its counts are how the members ended.
SELECT job_id, value, at FROM seen LEFT JOIN job member ON parent = job_id WHERE name = 'members'
GROUP BY 1, 2, 3 HAVING bool_or(
    id IS NOT NULL AND (CASE state WHEN 'dead' THEN closed ELSE finished END <= at) IS NOT TRUE
) OR value <> concat_ws(
    ' ', count(*) FILTER (WHERE state = 'succeeded'), count(*) FILTER (WHERE state = 'skipped'),
    count(*) FILTER (WHERE state = 'dead')
);

-- rule: no parent gathers or goes on twice
-- The `key` of a gatherer is how many members it has.
SELECT id, members, went_on FROM job
LEFT JOIN (SELECT parent AS id, count(*) AS members FROM job WHERE task = 'member' GROUP BY 1) m
    USING (id)
LEFT JOIN (SELECT job_id AS id, count(*) AS went_on FROM chaos.step WHERE name = 'after' GROUP BY 1) s
    USING (id),
LATERAL (SELECT CASE WHEN task = 'gatherer' THEN key WHEN flaw = 'gathers' THEN 2 END AS planned) p
WHERE coalesce(members, 0) <> coalesce(planned, 0) OR planned IS NOT NULL AND went_on > 1;

-- rule: no order broken
SELECT id, before, began, free_at FROM (
    SELECT id, began, lag(id) OVER w AS before,
        lag(greatest(coalesce(finished, 'infinity'), ended)) OVER w AS free_at
    FROM job LEFT JOIN (
        SELECT job_id AS id, min(began) AS began, max(ended) AS ended FROM run GROUP BY 1
    ) r USING (id)
    WHERE task = 'ordered' WINDOW w AS (PARTITION BY key ORDER BY ref)
) pairs WHERE began < free_at;

-- rule: no concurrency limit broken
-- A job by itself has a limit of one, and so have the duplicates of an idempotency key.
SELECT what, id, at, running FROM (
    SELECT what, id, at, most,
        sum(step) OVER (PARTITION BY what, shared ORDER BY at, step DESC) AS running
    FROM run JOIN job ON id = job_id,
    LATERAL (VALUES (began, 1), (ended, -1)) events (at, step),
    LATERAL (VALUES
        ('work', coalesce(ref, -id), 1),
        ('key', CASE WHEN task = 'limited' THEN key END, {CONCURRENCY}),
        ('service', CASE WHEN task = 'notice' THEN 0 END, {SERVICE_CONCURRENCY})
    ) limits (what, shared, most)
    WHERE shared IS NOT NULL
) counted WHERE running > most;

-- rule: no rate limit broken
-- A job is let through between its claim and its handler's start. Only those count whose whole
-- span lies in one period, so a slow machine can hide a breach but never make one up.
WITH start AS (
    SELECT key, id, coalesce(f.claimed, job.claimed) AS claimed, max(began) AS began
    FROM run JOIN job ON id = run.job_id
    LEFT JOIN failure f ON (f.job_id, f.number) = (id, attempt)
    WHERE task = 'rated' GROUP BY key, id, attempt, 3
)
SELECT key, a.id, count(*) AS starts FROM start a JOIN start b USING (key)
WHERE b.claimed >= a.claimed AND b.began >= b.claimed AND b.began < a.claimed + {PERIOD}
GROUP BY key, a.id, a.claimed HAVING count(*) > {RATE};

-- rule: reaped only after its lease
SELECT job_id, number, worker FROM failure f WHERE cause = 'lease_ended' AND NOT EXISTS (
    SELECT FROM lapse l WHERE l.worker = f.worker AND l.began < f.finished AND l.ended > f.claimed
);

-- rule: no innocent job charged
-- A job may pay for its own flaw, for a database that it could not reach, for a child that was
-- killed under it, and for a worker that was lost while it held no other job.
SELECT id, task, flaw, number, outcome, category, cause FROM failure f JOIN job ON id = job_id
WHERE outcome <> 'suspect' AND NOT is_stopped AND NOT CASE cause
    WHEN 'database_unavailable' THEN true
    -- The disk had room again when the worker looked, as it has after a job that fills it by itself.
    WHEN 'database_full' THEN EXISTS (
        SELECT FROM chaos.freed WHERE began < f.finished AND ended > f.claimed
    )
    WHEN 'exited with code 66' THEN flaw = 'kills_child'
    WHEN 'down' THEN task = 'notice'
    WHEN 'timed_out' THEN flaw = 'hangs'
    WHEN 'voided' THEN task IN (SELECT task FROM with_effects)
    WHEN 'killed by SIGKILL' THEN EXISTS (
        SELECT FROM chaos.killed k WHERE k.supervisor::text = split_part(f.worker, ':', 2)
        AND k.began < f.finished AND k.ended > f.claimed
    )
    WHEN 'lease_ended' THEN NOT EXISTS (
        SELECT FROM failure other WHERE (other.worker, other.cause) = (f.worker, f.cause)
        AND other.job_id <> f.job_id AND other.finished = f.finished
    )
    -- It only met the doubt that an earlier call had left.
    WHEN '' THEN category = 'effect_in_doubt' AND 1 < (
        SELECT count(DISTINCT m.began) FROM chaos.mark m JOIN chaos.plan p USING (job_id)
        WHERE p.ref = job.ref AND m.began < f.finished
    )
    ELSE cause = flaw
END;

-- rule: no innocent job dead
-- Without a deadly flaw, it takes an effect that cannot be repeated, or a whole budget of charges.
SELECT id, task, flaw, number, category, cause FROM failure f JOIN job ON id = job_id
WHERE outcome = 'dead' AND NOT is_stopped
    AND flaw NOT IN ('hangs', 'kills_child', 'kills_worker')
    AND NOT (flaw IN ('broken', 'hopeless') AND cause = flaw)
    AND NOT (task IN (SELECT task FROM with_effects WHERE task <> 'charge') AND category = 'effect_in_doubt')
    AND {MAX_ATTEMPTS} > (
        SELECT count(*) FROM failure charge
        WHERE charge.job_id = id AND charge.outcome <> 'suspect' AND charge.number <= f.number
        AND charge.number > (
            SELECT coalesce(max(number), 0) FROM failure
            WHERE job_id = id AND outcome = 'dead' AND number < f.number
        )
    );

-- rule: no job dies during an outage
-- One has begun once five jobs have failed with no success between. Two workers' outcomes may be
-- written in another order than their times have, so each time has a second's margin.
SELECT job_id, number FROM failure death WHERE outcome = 'dead' AND cause = 'down' AND 5 <= (
    SELECT count(DISTINCT job_id) FROM failure
    WHERE cause = 'down' AND finished < death.finished - 1 AND finished > 1 + (
        SELECT coalesce(max(finished), 0) FROM job
        WHERE task = 'notice' AND state = 'succeeded' AND finished < death.finished + 1
    )
);

-- rule: no job stopped without a change
SELECT id, task, number, category FROM failure f JOIN job ON id = job_id
WHERE is_stopped AND NOT CASE category
    WHEN 'effect_changed' THEN task = 'transfer' AND number > 1
    ELSE task = 'bill' AND EXISTS (SELECT FROM job o WHERE o.ref = job.ref AND o.key <> job.key)
END;

-- rule: an audit entry for every replay
WITH item AS (
    SELECT i.replay_id, i.letter_id, i.released_at, entry.letter_id IS NOT NULL AS is_audited
    FROM django_deadletter_replayitem i LEFT JOIN (
        SELECT (details ->> 'replay')::bigint AS replay_id, letter_id
        FROM django_deadletter_auditevent e
        JOIN django_deadletter_auditsubject ON event_id = e.id
        WHERE action = 'replay' AND actor <> '' AND reason <> ''
    ) entry USING (replay_id, letter_id)
)
SELECT id, replays, deaths, released, audited FROM job
LEFT JOIN (
    SELECT job_id AS id, count(*) AS deaths FROM failure WHERE outcome = 'dead' GROUP BY 1
) d USING (id)
LEFT JOIN (
    SELECT letter_id AS letter, count(released_at) AS released, bool_and(is_audited) AS audited
    FROM item GROUP BY 1
) i USING (letter)
WHERE NOT audited OR coalesce(released, 0) <> replays
    OR coalesce(deaths, 0) <> replays + (state = 'dead')::int;

-- rule: the counters agree with the rows
WITH attempt AS (
    SELECT job.*, outcome, category, cause FROM failure JOIN job ON id = job_id
), counted (name, labels) AS (
    SELECT 'finished', ARRAY[queue, state] FROM job WHERE finished IS NOT NULL
    UNION ALL SELECT 'attempts', ARRAY[task, state, ''] FROM job
        WHERE state = 'succeeded' OR reason = 'skips'
    UNION ALL SELECT 'attempts', ARRAY[task, outcome, category] FROM attempt
    UNION ALL SELECT 'skipped', ARRAY[task, reason] FROM job WHERE state = 'skipped'
    UNION ALL SELECT 'dead_letters', ARRAY[task, category] FROM attempt WHERE outcome = 'dead'
    UNION ALL SELECT 'reaped', ARRAY[queue] FROM attempt WHERE cause = 'lease_ended'
    UNION ALL SELECT 'replay_outcomes', ARRAY[split_part(task, '.', 4), state]
        FROM django_deadletter_replayitem WHERE state NOT IN ('waiting', 'released')
), kept AS (
    SELECT name, amount, ARRAY(
        SELECT replace(label, 'tests.chaos.tasks.', '') FROM jsonb_array_elements_text(
            CASE name WHEN 'dead_letters' THEN labels - 2 ELSE labels END
        ) label
    ) AS labels FROM tally WHERE name NOT LIKE '%seconds%'
)
SELECT name, labels, rows, counter
FROM (SELECT name, labels, count(*) AS rows FROM counted GROUP BY 1, 2) a
FULL JOIN (SELECT name, labels, sum(amount) AS counter FROM kept GROUP BY 1, 2) b
    USING (name, labels)
WHERE coalesce(rows, 0) <> coalesce(counter, 0);
