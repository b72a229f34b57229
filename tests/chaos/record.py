"""What was seen from outside the queue, as tables beside the queue's own."""

from django.db import connection

_TABLES = """
    CREATE SCHEMA chaos;
    -- Written during the run.
    CREATE TABLE chaos.batch (number int PRIMARY KEY);
    CREATE TABLE chaos.write (ref int);
    CREATE TABLE chaos.step (
        job_id bigint, name text, value text,
        at float8 DEFAULT date_part('epoch', clock_timestamp())
    );
    CREATE TABLE chaos.beat (worker text, good_until timestamptz, seen_at timestamptz);
    CREATE FUNCTION chaos.note_beat() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO chaos.beat
        VALUES (NEW.name, NEW.heartbeat_at + NEW.lease * interval '1 s', clock_timestamp());
        RETURN NULL;
    END $$;
    CREATE TRIGGER note_beat AFTER INSERT OR UPDATE ON django_deadletter_worker
        FOR EACH ROW EXECUTE FUNCTION chaos.note_beat();
    CREATE TABLE chaos.entry (key text, state text, at float8, is_durable bool);
    CREATE FUNCTION chaos.note_entry() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO chaos.entry VALUES (
            NEW.key, NEW.state, date_part('epoch', clock_timestamp()),
            current_setting('synchronous_commit') = 'on'
        );
        RETURN NULL;
    END $$;
    -- It fires as the statement ends, and a crash loses its row together with the effect's.
    CREATE TRIGGER note_entry AFTER INSERT OR UPDATE OF state ON django_deadletter_effect
        FOR EACH ROW EXECUTE FUNCTION chaos.note_entry();
    -- Kept outside the database until the run is over.
    CREATE TABLE chaos.plan (job_id bigint PRIMARY KEY, task text, ref int, key int, flaw text);
    CREATE TABLE chaos.mark (job_id bigint, attempt int, skew int, began float8, ended float8);
    CREATE TABLE chaos.done (task text, ref int, amount int);
    CREATE TABLE chaos.call (key text, called float8, went_on float8);
    CREATE TABLE chaos.seen (job_id bigint, name text, value text, at float8);
    CREATE TABLE chaos.crash (began float8, ended float8);
    CREATE TABLE chaos.freed (began float8, ended float8);
    CREATE TABLE chaos.killed (supervisor int, began float8, ended float8);
    CREATE TABLE chaos.drained (supervisor int, began float8);
"""


def create():
    with connection.cursor() as cursor:
        cursor.execute(_TABLES)


def drop():
    with connection.cursor() as cursor:
        cursor.execute("DROP SCHEMA chaos CASCADE")


def load(enqueued, folder, done, killed=(), drained=(), crashes=(), freed=()):
    """`enqueued` has the planned item of each job id. The last four are from `Faults`."""
    tables = {
        "plan": ((job_id, *item[:4]) for job_id, item in enqueued.items()),
        "mark": _read(folder / "runs"),
        "call": _read(folder / "calls"),
        "seen": _read(folder / "seen"),
        "done": done,
        "killed": killed,
        "drained": drained,
        "crash": crashes,
        "freed": freed,
    }
    with connection.cursor() as cursor:
        for table, rows in tables.items():
            with cursor.copy(f"COPY chaos.{table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            cursor.execute(f"ANALYZE chaos.{table}")


def _read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return ([value or None for value in line.split(",")] for line in lines)
