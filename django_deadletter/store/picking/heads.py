"""The SQL that reads the first jobs of each queue."""

from ..db import JOB, POSTGRES, QUEUED_INDEX, Dialect

# The condition that a job's `shared_losses` is in the range that `losses_params` gives.
FITS_LOSSES = "shared_losses BETWEEN %(fewest)s AND %(most)s"


def losses_params(losses: range) -> dict[str, int]:
    return {"fewest": losses.start, "most": losses.stop - 1}


def queues_table(sql: Dialect, every_queue: bool) -> str:
    """Return the table `queues(name)`: those in `db.queue_rows`, or every queue that has work."""
    if not every_queue:
        return f"queues AS (SELECT name FROM {sql.rows(name='text')})"
    # Each step finds the next queue in the index, without reading the jobs in between.
    return f"""queues(name) AS (
        SELECT (
            SELECT queue FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
            WHERE state = 'queued' AND is_brokered = false ORDER BY queue LIMIT 1
        ) UNION ALL SELECT (
            SELECT queue FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
            WHERE state = 'queued' AND is_brokered = false AND queue > name ORDER BY queue LIMIT 1
        ) FROM queues WHERE name IS NOT NULL
    )"""


def peek_sql(sql: Dialect) -> str:
    """Return a query for the most `shared_losses` at the heads of `queues_table`, or null."""
    return f"""SELECT max((
        SELECT shared_losses FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
        WHERE state = 'queued' AND is_brokered = false AND queue = queues.name
        ORDER BY priority DESC, id LIMIT 1
    )) FROM queues"""


def picked_tables(sql: Dialect, every_queue: bool, from_bookmarks: bool) -> str:
    """
    Return tables that end in `picked`: the next `limit` jobs, locked, with the queues in turns.

    The parameter `served` has each queue's latest turn. With `from_bookmarks`, only the queues and
    priorities in the parameter `bookmarks` are read, each from its id on.
    """
    queues, start = queues_table(sql, every_queue), ""
    if from_bookmarks:
        marks = sql.rows("bookmarks", name="text", level="smallint", first_id="bigint")
        queues = f"queues AS (SELECT * FROM {marks})"
        # With `=`, the planner may look for them among all jobs, in the order of their ids.
        start = "AND priority BETWEEN queues.level AND queues.level AND id >= queues.first_id"
    # The head of each queue is read apart, so one queue's backlog costs the others nothing.
    head = f"""
        FROM {JOB} {sql.indexed_by(QUEUED_INDEX)}
        WHERE state = 'queued' AND is_brokered = false AND queue = queues.name
            AND {FITS_LOSSES} {start}
        ORDER BY priority DESC, id LIMIT %(limit)s {sql.skip_locked}
    """
    if sql is POSTGRES:
        locked = f"(SELECT id, priority, fair_digest {head}) AS locked"
        heads = f"CROSS JOIN LATERAL (SELECT *, row_number() OVER () AS n FROM {locked}) AS head"
        place = "head.n"
    else:
        heads = f"CROSS JOIN {JOB} AS head ON head.id IN (SELECT id {head})"
        place = "row_number() OVER (PARTITION BY queues.name ORDER BY head.priority DESC, head.id)"
    return f"""RECURSIVE {queues},
        picked AS MATERIALIZED (
            SELECT head.id, queues.name AS queue, head.priority, head.fair_digest
            FROM queues LEFT JOIN {sql.rows("served", queue="text", turn="bigint")}
                ON v.queue = queues.name
            {heads}
            ORDER BY {place}, coalesce(v.turn, 0), head.priority DESC, head.id
            LIMIT %(limit)s
        )"""
