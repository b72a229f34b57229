"""What was seen from outside the queue, as tables beside the queue's own."""

from django.db import connection

_TABLES = """
    CREATE SCHEMA chaos;
    -- Written during the run.
    CREATE TABLE chaos.batch (number int PRIMARY KEY);
    CREATE TABLE chaos.write (ref int);
    CREATE TABLE chaos.beat (worker text, good_until timestamptz, seen_at timestamptz);
    CREATE FUNCTION chaos.note_beat() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO chaos.beat
        VALUES (NEW.name, NEW.heartbeat_at + NEW.lease * interval '1 s', clock_timestamp());
        RETURN NULL;
    END $$;
    CREATE TRIGGER note_beat AFTER INSERT OR UPDATE ON django_deadletter_worker
        FOR EACH ROW EXECUTE FUNCTION chaos.note_beat();
    -- Kept outside the database until the run is over.
    CREATE TABLE chaos.plan (job_id bigint PRIMARY KEY, task text, ref int, key int, flaw text);
    CREATE TABLE chaos.mark (job_id bigint, attempt int, skew int, began float8, ended float8);
    CREATE TABLE chaos.done (task text, ref int, amount int);
    CREATE TABLE chaos.killed (supervisor int, began float8, ended float8);
    CREATE TABLE chaos.drained (supervisor int, began float8);
"""


def create():
    with connection.cursor() as cursor:
        cursor.execute(_TABLES)


def drop():
    with connection.cursor() as cursor:
        cursor.execute("DROP SCHEMA chaos CASCADE")


def load(enqueued, folder, done, killed=(), drained=()):
    """`enqueued` has the planned item of each job id. The last two are from `Faults`."""
    marks = (line.split(",") for line in (folder / "runs").read_text().splitlines())
    tables = {
        "plan": ((job_id, *item[:4]) for job_id, item in enqueued.items()),
        "mark": ([value or None for value in mark] for mark in marks),
        "done": done,
        "killed": killed,
        "drained": drained,
    }
    with connection.cursor() as cursor:
        for table, rows in tables.items():
            with cursor.copy(f"COPY chaos.{table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            cursor.execute(f"ANALYZE chaos.{table}")
