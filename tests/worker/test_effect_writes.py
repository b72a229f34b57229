"""The writes of effects in a real worker, whose slots share a connection and commits."""

import pytest
from django.db import transaction

from django_deadletter.models import Effect, Job, Key
from tests.support.database import sql
from tests.support.workers import wait_for, wait_until

from . import effect_tasks

ONE_CHILD = ("--processes", 1, "--threads", 8)


@pytest.fixture
def commits(transactional_db):
    """Call it with columns of `written`, for their distinct values over all writes of effects."""
    sql(
        """CREATE TABLE written (state text, transaction bigint, synchronous text, pid int);
        CREATE FUNCTION note_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_advisory_xact_lock_shared(1);
            IF NEW.result = '"refused by the database"' THEN RAISE 'No.'; END IF;
            INSERT INTO written VALUES (
                NEW.state, txid_current(), current_setting('synchronous_commit'), pg_backend_pid()
            );
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER note_write AFTER INSERT OR UPDATE ON django_deadletter_effect
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note_write()"""
    )
    yield lambda columns: sql(f"SELECT DISTINCT {columns} FROM written ORDER BY {columns}")
    sql("DROP FUNCTION note_write CASCADE; DROP TABLE written")


def test_done_survives_the_death_of_the_process(workers):
    result = effect_tasks.dies_after_its_effect.enqueue()
    workers.start()
    assert wait_for(result, "succeeded").attempts == 2
    assert len(workers.marks("charged")) == 1


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("usual", "for_a_start"), [("on", "on"), ("off", "on"), ("remote_apply", "remote_apply")]
)
def test_every_start_waits_for_the_disk_and_done_does_not(workers, commits, usual, for_a_start):
    result = effect_tasks.is_refused_once.enqueue()
    workers.start(database={"OPTIONS": {"options": f"-c synchronous_commit={usual}"}})
    wait_for(result, "succeeded")
    assert commits("state, synchronous") == [
        ("done", "off"),
        ("not_performed", usual),
        ("started", for_a_start),
    ]


@pytest.mark.postgres
def test_slots_share_commits_and_a_refused_row_harms_no_other(workers, commits):
    results = [effect_tasks.pays.enqueue(number) for number in range(7)]
    refused = effect_tasks.pays.enqueue(7, "refused by the database")
    workers.start(*ONE_CHILD)
    workers.wait_for_marks("before the effects", 8)

    # The first start cannot commit, so the others gather behind it.
    with transaction.atomic():
        sql("SELECT pg_advisory_xact_lock(1)")
        workers.release("before the effects")
        wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        workers.wait_for_marks("starting", 8)
        assert not workers.marks("charged")

    assert [wait_for(result, "succeeded").attempts for result in results] == [1] * 7
    assert wait_for(refused, "dead").dead_letter.category == "effect_in_doubt"
    assert sorted(mark["number"] for mark in workers.marks("charged")) == list(range(8))
    starts = [row for row in commits("state, transaction") if row[0] == "started"]
    assert len(starts) < Effect.objects.count() == 15
    assert Key.objects.exclude(arguments="").count() == 8


@pytest.mark.postgres
def test_a_job_that_has_lost_its_claim_starts_nothing_and_stops_no_other(workers):
    lost, kept = (effect_tasks.pays.enqueue(number) for number in range(2))
    worker = workers.start(*ONE_CHILD, lease=600)
    workers.wait_for_marks("before the effects", 2)
    Job.objects.filter(pk=lost.id).update(token=1)

    workers.release("before the effects")

    wait_for(kept, "succeeded")
    wait_until(lambda: "no longer this worker's" in worker.log)
    assert [mark["number"] for mark in workers.marks("charged")] == [1]


@pytest.mark.postgres
def test_a_connection_that_died_while_idle_costs_no_attempt(workers, commits):
    workers.release("before the effects")
    workers.start("--processes", 1)
    wait_for(effect_tasks.pays.enqueue(1), "succeeded")
    [(pid,)] = commits("pid")

    sql(f"SELECT pg_terminate_backend({pid}, 10000)")

    assert wait_for(effect_tasks.pays.enqueue(2), "succeeded").attempts == 1


@pytest.mark.postgres
def test_the_engines_own_work_opens_no_connection_for_a_slot(workers):
    result = effect_tasks.works_without_the_orm.enqueue(1, "large " * 2000)
    workers.start("--processes", 1)
    assert wait_for(result, "succeeded").attempts == 2
    assert [mark["has_connection"] for mark in workers.marks("ended")] == [False, False]
