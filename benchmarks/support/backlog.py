"""A week of the example shop's jobs, written in SQL because running them would take too long."""

import json

from django.db import connection

GROUPS = 60
TASKS = 500

# Every tenth job is dead. Half of those died in one outage, within the last hour.
_JOBS = """
    INSERT INTO django_deadletter_job (id, task, state, reason, attempts, enqueued_at, scheduled_at,
        finished_at, idempotency_key, key_digest, key_scope, has_effects, payload, request_id)
    SELECT n, task, state, CASE WHEN state = 'dead' THEN 'http_503' ELSE '' END, 1, at, at,
        CASE WHEN state IN ('dead', 'succeeded') THEN at + interval '5 minutes' END,
        key, encode(sha256(key::bytea), 'hex'), task, true, payload,
        CASE WHEN n % 3 = 0 THEN 'request-' || n END
    FROM generate_series(1, {jobs}) AS n, LATERAL (SELECT
        CASE WHEN n % 10 = 0 THEN 'dead' WHEN n % 100 = 1 THEN 'queued'
            WHEN n % 100 = 2 THEN 'scheduled' ELSE 'succeeded' END AS state,
        now() - interval '5 minutes' - (1 - n / {jobs}.0)
            * CASE WHEN n % 20 = 0 THEN interval '50 minutes' ELSE interval '7 days' END AS at,
        'shop.tasks.' || CASE WHEN n % 4 = 0 THEN 'send_welcome_email' ELSE 'pay_order' END AS task,
        CASE WHEN n % 4 = 0 THEN 'welcome:' ELSE 'order:' END || n AS key,
        json_build_object('args', '[]'::json, 'kwargs', CASE WHEN n % 4 = 0
            THEN json_build_object('send_id', n, 'address', 'reader' || n || '@example.com')
            ELSE json_build_object('order_id', n, 'card_token', 'tok_visa') END) AS payload) AS job;

    INSERT INTO django_deadletter_tag (job_id, name)
    SELECT id, 'customer:' || id % 50000 FROM django_deadletter_job
    UNION ALL SELECT id, 'team:growth' FROM django_deadletter_job WHERE id % 3 = 0
    UNION ALL SELECT id, 'region:eu' FROM django_deadletter_job WHERE id / 7 % 3 = 0;

    INSERT INTO django_deadletter_schedule (task, aliases, cron, zone, every, version, replaced,
        seen_at, next_at, last_at, job_id, skips)
    VALUES ('shop.tasks.pay_order', '[]', '', '', 60, '', '[]', 1, 1, 1, 201, 0);

    INSERT INTO django_deadletter_key (digest, task, holders, starts, failures, succeeded_by)
    SELECT key_digest, task, '[]', '[]', (state = 'dead')::int,
        CASE WHEN state = 'succeeded' THEN id END
    FROM django_deadletter_job;

    INSERT INTO django_deadletter_effect
        (owner, task, idempotency_key, name, name_digest, state, key, job_id, token,
        can_settle_itself, has_dead_job)
    SELECT key_digest, task, idempotency_key, 'send', 'send',
        CASE WHEN state = 'succeeded' THEN 'done' WHEN id % 600 = 10 THEN 'started'
            ELSE 'not_performed' END, md5(id::text), id, 1, false, state = 'dead'
    FROM django_deadletter_job WHERE finished_at IS NOT NULL
"""
_LETTERS = """
    INSERT INTO django_deadletter_deadletter (job_id, state, task, queue, key_digest, key_scope,
        idempotency_key, category, reason, error_type, fingerprint, code_version, environment,
        owner, created_at, died_at)
    SELECT id, 'open', task, queue, key_digest, key_scope, idempotency_key,
        CASE WHEN id % 600 = 10 THEN 'effect_in_doubt' WHEN id % 100 = 30 THEN 'unauthorized'
            ELSE 'transient' END, reason, 'urllib.error.HTTPError',
        lpad((CASE WHEN id % 20 = 0 THEN 0 ELSE id / 10 % (2 * {groups}) END)::text, 16, '0'),
        '1.0.0', 'production', 'payments', finished_at, finished_at
    FROM django_deadletter_job WHERE state = 'dead' ORDER BY id;

    INSERT INTO django_deadletter_attempt (job_id, number, outcome, started_at, finished_at, worker,
        code_version, category, reason, fingerprint, error_type, message, causes, traceback)
    SELECT job_id, 1, 'dead', died_at, died_at, 'worker', code_version, category, reason,
        fingerprint, error_type, 'Service Unavailable', '', repeat('A line of a traceback. ', 40)
    FROM django_deadletter_deadletter;

    INSERT INTO django_deadletter_failuregroup
        (fingerprint, task, category, error_type, reason, owner, deaths, first_code_version)
    SELECT fingerprint, min(task), min(category), min(error_type), min(reason), min(owner),
        count(*), min(code_version)
    FROM django_deadletter_deadletter GROUP BY fingerprint
"""
# Given a replay and its audit entry: it took every dead letter, and each failed again.
_REPLAY = """
    INSERT INTO django_deadletter_replayitem (replay_id, letter_id, state, task)
    SELECT {replay}, id, 'failed_same', task FROM django_deadletter_deadletter;

    INSERT INTO django_deadletter_auditsubject (event_id, letter_id, job_id, task)
    SELECT {event}, id, job_id, task FROM django_deadletter_deadletter
"""
# Given a span and a histogram: every task has had attempts in each of its periods.
_HISTORY = """
    INSERT INTO django_deadletter_taskactivity
        (seconds, start, task, expires_at, succeeded, skipped, failed, dead, waits, runs)
    SELECT {seconds}, (extract(epoch FROM now())::bigint / {seconds} - period) * {seconds},
        'shop.tasks.' || CASE WHEN n = 1 THEN 'pay_order' ELSE 'task_' || n END,
        now() + interval '1 day', 140, 5, 5, 1, '{histogram}', '{histogram}'
    FROM generate_series(1, {tasks}) AS n, generate_series(0, {periods}) AS period
"""


def fill(jobs: int) -> None:
    from django.utils import timezone

    from django_deadletter.models import AuditEvent, Key, Replay
    from django_deadletter.store import activity, counters, db, pauses

    with db.transaction():
        pauses.pause(Key.Kind.TASK_PAUSE, ["shop.tasks.pay_order"], None, "an outage")
        pauses.pause(Key.Kind.QUEUE_PAUSE, ["default"], None, "an outage")
    decision = {"actor": "operator", "reason": "the provider is back"}
    replay = Replay.objects.create(**decision, finished_at=timezone.now())
    event = AuditEvent.objects.create(
        **decision, action="replay", count=jobs // 10, details={"replay": replay.pk}
    )
    values = {"jobs": jobs, "groups": GROUPS, "replay": replay.pk, "event": event.pk}
    with connection.cursor() as cursor:
        # It skips the checks of foreign keys, which would take most of the time.
        cursor.execute("SET session_replication_role = replica")
        for statements in (_JOBS, _LETTERS, _REPLAY):
            cursor.execute(statements.format(**values))
        histogram = json.dumps({f"{bound:g}": 10 for bound in counters.FINE_BUCKETS[10:25]})
        for span in activity.SPANS.values():
            cursor.execute(_HISTORY.format(**span._asdict(), tasks=TASKS, histogram=histogram))
        cursor.execute("RESET session_replication_role")
        # As autovacuum would have left it.
        cursor.execute("VACUUM ANALYZE")
