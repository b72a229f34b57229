"""Prepared statements: on a project's own connection, and on the supervisor's."""

import os
import tracemalloc
from contextlib import contextmanager, suppress
from itertools import count

import psycopg
import pytest
from django.db import connection, transaction

from django_deadletter import enqueue_many, task
from django_deadletter.core.records import Ending, Outcome
from django_deadletter.models import Effect, Job
from django_deadletter.store import claims, db, effects, pending_work, turns
from django_deadletter.store.connections import postgres_session
from django_deadletter.store.status import gauges
from tests.support import inline
from tests.support.network import find_pgbouncer, pgbouncer
from tests.testapp import tasks

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]
prepares = pytest.mark.skipif(
    not postgres_session.notices_discards(psycopg.__version__),
    reason="this psycopg is too old to prepare",
)

BACKLOG = 1200


@task(concurrency_limit=1)
def one_at_a_time():
    pass


@task(idempotency_key="{n}", ordering_key="k")
def in_turn(n):
    pass


@task(idempotency_key="{n}")
def pays(n):
    pass


@task(ordering_key="k")
def only_in_turn():
    pass


@task(atomic=True)
def atomic():
    pass


@task
def refused():
    raise ValueError


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def connected(**changes):
    """A connection that remembers nothing of other tests, and leaves them nothing."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in changes.items():
            patch.setitem(connection.settings_dict, name, value)
        connection.close()
        try:
            yield
        finally:
            connection.close()


def enqueue_often():
    for _ in range(25):
        tasks.echo.enqueue()


def prepared():
    return sql("SELECT count(*) FROM pg_prepared_statements")[0][0]


@prepares
def test_a_prepared_enqueue_follows_rollbacks_migrations_and_the_search_path():
    with connected():
        with transaction.atomic():
            enqueue_often()
            transaction.set_rollback(True)
        assert not Job.objects.exists()

        with transaction.atomic():
            kept = tasks.echo.enqueue()
            with suppress(ZeroDivisionError), transaction.atomic():
                tasks.echo.enqueue(), 1 / 0
            sql(f"CREATE SCHEMA tenant CREATE TABLE {db.JOB} (LIKE public.{db.JOB} INCLUDING ALL)")
            tasks.echo.enqueue()
            sql("SET LOCAL search_path = tenant")
            tasks.echo.enqueue()
            assert (prepared(), Job.objects.count()) == (1, 1)
            sql(f"ALTER TABLE {db.JOB} ADD COLUMN extra int")
            tasks.echo.enqueue()
            assert Job.objects.count() == 2
            sql("DROP SCHEMA tenant CASCADE")
        assert Job.objects.filter(pk__gte=kept.id).count() == Job.objects.count() == 2


def test_enqueues_go_on_when_a_pool_resets_the_connection_between_requests():
    with connected():
        enqueue_often()
        for reset in "DISCARD ALL", "DISCARD ALL", "DEALLOCATE ALL":
            sql(reset), sql(reset)
            with transaction.atomic():
                tasks.echo.enqueue()
        assert Job.objects.count() == 28


def test_enqueues_go_on_under_a_wrapper_that_adds_a_statement_of_its_own():
    def with_audit_context(execute, statement, params, many, context):
        execute(f"SELECT set_config('audit.user', 'a', true); {statement}", params, many, context)
        context["cursor"].nextset()

    with connected(), connection.execute_wrapper(with_audit_context):
        enqueue_often()
    assert Job.objects.count() == 25


def test_each_enqueue_is_one_whole_statement_in_the_query_log(django_assert_num_queries):
    with connected(), transaction.atomic(), django_assert_num_queries(25) as log:
        enqueue_often()
    assert all(tasks.echo.module_path in query["sql"] for query in log)


def test_preparing_leaves_no_other_statement_in_the_drivers_memory():
    with connected():
        enqueue_often()
        tracemalloc.start()
        try:
            for number in range(20):
                sql(f"SELECT length('{number:0100000}')")
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 5 * 100_000


def test_nothing_is_prepared_where_the_project_forbids_it():
    with connected(OPTIONS={"prepare_threshold": None}):
        enqueue_often()
        db.keep_session(lock_timeout=1)
        assert len(inline.run_once()) == 25
        assert not prepared()


def test_nothing_is_left_in_the_sessions_of_a_pooler(cluster):
    if not find_pgbouncer() and not os.environ.get("CI"):
        pytest.skip("PgBouncer is not installed")
    with pgbouncer(cluster.port, pool_size=1) as port, connected(PORT=port):
        enqueue_often()
        db.keep_session(lock_timeout=1)
        assert len(inline.run_once()) == 25
        assert (prepared(), sql("SHOW enable_seqscan")) == (0, [("on",)])


def add_backlog():
    sql(
        f"""INSERT INTO {db.JOB} (task, state, queue, payload)
            SELECT 'other', 'queued', 'bulk', '' FROM generate_series(1, {BACKLOG});
            INSERT INTO {db.JOB} (task, state, blocked_on, payload)
            SELECT 'other', 'blocked', 0, '' FROM generate_series(1, {BACKLOG});
            INSERT INTO {db.JOB} (task, state, run_at, order_digest, payload)
            SELECT 'other', 'scheduled', 'infinity', 'x', '' FROM generate_series(1, {BACKLOG});
            INSERT INTO {db.KEY} (task, digest, holders, starts)
            SELECT 'other', n, '[]', '[]' FROM generate_series(1, {BACKLOG}) AS n"""
    )


def rows_read(work):
    counted = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
                 WHERE relname ~ 'deadletter'"""
    with transaction.atomic():
        [(before,)] = sql(counted)
        work()
        return sql(counted)[0][0] - before


@pytest.mark.parametrize(
    ("analysed", "options"),
    [("never", {}), ("when empty", {}), ("when full", {"server_side_binding": True})],
    ids=str,
)
def test_plans_made_for_an_empty_table_read_little_of_a_full_one(analysed, options):
    def one_round():
        enqueue_many(one_at_a_time, [{}] * 2)
        tasks.echo.enqueue(), refused.enqueue()
        for _ in range(2):
            assert claims.peek(["default"]) == claims.peek([]) == 0
            assert claims.take("worker", ["default"], 1, claims.MUST_RUN_ALONE)[2] == 0
            for claim in claims.take("worker", ["default"], 4, claims.MAY_SHARE)[0]:
                inline.run(claim)

    with connected(OPTIONS=options):
        if analysed == "when empty":
            sql(f"ANALYZE {db.JOB}")
        db.keep_session(lock_timeout=1)
        one_round()
        assert prepared()
        add_backlog()
        if analysed == "when full":
            sql(f"ANALYZE {db.JOB}")

        assert rows_read(one_round) < BACKLOG / 4
        assert Job.objects.filter(finished_at__isnull=False).count() == 8


@pytest.mark.parametrize("analysed_with", [None, 0, 1])
def test_the_gates_plans_that_were_made_for_small_tables_read_little_of_full_ones(analysed_with):
    numbers = count()

    def one_round(jobs=3):
        enqueue_many(in_turn, [{"n": next(numbers)} for _ in range(jobs)])
        for _ in range(jobs):
            (claim,) = claims.take("worker", ["default"], 2, claims.MAY_SHARE)[0]
            inline.run(claim)
        enqueue_many(only_in_turn, [{}] * jobs)
        held = claims.take("worker", ["default"], 2, claims.MAY_SHARE)[0]
        while held:
            ended = [(claim, Outcome(claim.id, claim.token, Ending.SUCCEED)) for claim in held]
            if not (held := turns.pass_on(ended, "worker", ["default"], 2, claims.MAY_SHARE)):
                inline.run(ended[0][0])

    with connected():
        if analysed_with is not None:
            one_round(analysed_with)
            sql(f"ANALYZE {db.JOB}, {db.KEY}")
        db.keep_session(lock_timeout=1)
        one_round()
        add_backlog()

        assert rows_read(one_round) < BACKLOG / 4
        assert Job.objects.filter(state="succeeded").count() == 2 * next(numbers)


@pytest.mark.parametrize("analysed_with", [None, 0, 1])
def test_the_effects_plans_that_were_made_for_small_tables_read_little_of_full_ones(analysed_with):
    numbers = count()

    def claimed(jobs):
        enqueue_many(pays, [{"n": next(numbers)} for _ in range(jobs)])
        return claims.take("worker", ["default"], jobs, claims.MAY_SHARE)[0]

    def write_effects(held):
        for claim in held:
            new = Effect(name="charge", name_digest="charge", named_by="", can_settle_itself=False)
            effects.finish(effects.begin(claim, new, "use", is_unread=True), "1", "", False)

    with connected():
        if analysed_with is not None:
            write_effects(claimed(analysed_with))
            sql(f"ANALYZE {db.JOB}, {db.KEY}, {Effect._meta.db_table}")
        db.keep_session(lock_timeout=1)
        rows_read(lambda: write_effects(claimed(1)))
        add_backlog()
        sql(
            f"""INSERT INTO {Effect._meta.db_table}
                    (owner, task, name, name_digest, state, key, job_id, token, can_settle_itself)
                SELECT n, 'other', '', '', 'started', '', 0, 0, false
                FROM generate_series(1, {BACKLOG}) AS n"""
        )
        held = claimed(2)

        assert rows_read(lambda: write_effects(held)) < BACKLOG / 4
        assert Effect.objects.filter(state="done").count() == next(numbers)


@prepares
def test_an_atomic_jobs_plan_is_replaced_when_a_small_table_has_grown():
    def run(jobs):
        enqueue_many(atomic, [{}] * jobs)
        held = claims.take("worker", ["default"], jobs, claims.MAY_SHARE)[0]
        return rows_read(lambda: [inline.run(claim) for claim in held])

    with connected():
        for _ in range(2):
            sql(f"TRUNCATE {db.JOB}, {db.KEY} CASCADE; ANALYZE {db.JOB}")
            run(10)
            add_backlog()
            run(1)
            assert run(25) < BACKLOG / 4
        assert sql("SELECT 1 FROM pg_prepared_statements WHERE statement ~ '^WITH moved'")


def test_the_idle_poll_does_not_read_another_queues_backlog():
    add_backlog()
    assert rows_read(lambda: pending_work.read(["mail"])) < BACKLOG / 4


def test_a_connection_that_prepares_everything_runs_jobs_and_reads_gauges():
    with connected(OPTIONS={"server_side_binding": True, "prepare_threshold": 0}):
        in_turn.enqueue(1)
        with db.transaction(lock_timeout=2):
            assert sql("SHOW lock_timeout") == [("2001ms",)]
        with gauges.reading():
            assert sql("SHOW transaction_read_only") == [("on",)]
            assert [row[:2] for row in gauges.jobs("queued")] == [("default", 1)]
        for claim in claims.take("worker", ["default"], 1, claims.MAY_SHARE)[0]:
            inline.run(claim)
        assert Job.objects.get().state == "succeeded"
