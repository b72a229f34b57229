"""Giving the fair keys turns, among the jobs that wait in one queue or for one key of the gate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from .. import db
from ..db import JOB, POSTGRES, Prepare
from .heads import FITS_LOSSES


class Line(NamedTuple):
    """Where jobs wait: an index, and the condition that picks one line of jobs from it."""

    index_name: str
    condition: str


IN_A_QUEUE = Line(
    "deadletter_job_fair_queued",
    f"state = 'queued' AND is_brokered = false AND queue = %(queue)s AND {FITS_LOSSES}",
)
AT_THE_GATE = Line("deadletter_job_fair_blocked", "state = 'blocked' AND blocked_on = %(key)s")


class Place(NamedTuple):
    """A locked job at the head of a line."""

    id: int
    priority: int
    fair_digest: str | None


def in_turns(
    places: Sequence[Place], line: Line, params: Mapping[str, Any], after: str
) -> list[Place]:
    """
    Return as many locked jobs, with each fair job's place given to the key whose turn it is.

    A place stays within its priority, and other jobs keep theirs. The turns go on from the key
    that follows `after`, in the order of the digests.
    """
    fair: dict[int, list[Place]] = defaultdict(list)
    for place in places:
        if place.fair_digest:
            fair[place.priority].append(place)
    chosen = {}
    for priority, own in fair.items():
        found = _choose(line, {**params, "priority": priority}, len(own), after)
        # Other workers may have locked the jobs of the keys in turn, and no place may stay empty.
        chosen[priority] = iter(dict.fromkeys([*found, *own]))
    return [next(chosen[place.priority]) if place.fair_digest else place for place in places]


def last_turn(places: Sequence[Place]) -> str:
    """Return the digest of the key that has the last turn among these jobs, or ""."""
    return next((place.fair_digest for place in reversed(places) if place.fair_digest), "")


def _choose(line: Line, params: dict[str, Any], count: int, after: str) -> list[Place]:
    """Lock the first job of each key, then the second of each, and so on up to `count`."""
    keys = _keys_after(line, params, after, count)
    if len(keys) < count and after:
        keys = list(dict.fromkeys(keys + _keys_after(line, params, "", count - len(keys))))
    jobs: dict[str, list[Place]] = {key: [] for key in keys}
    while keys and count > 0:
        depth = -(-count // len(keys))
        lengths = {key: len(jobs[key]) for key in keys}
        rows = [{"digest": key, "after": jobs[key][-1].id if jobs[key] else 0} for key in keys]
        for job_id, key in sorted(_lock_jobs(line, params | {"limit": depth}, rows)):
            jobs[key].append(Place(job_id, params["priority"], key))
            count -= 1
        keys = [key for key in keys if len(jobs[key]) == lengths[key] + depth]
    return [place for turn in zip_longest(*jobs.values()) for place in turn if place]


def _keys_after(line: Line, params: dict[str, Any], after: str, limit: int) -> list[str]:
    # Each step finds the next key in the index, without reading the jobs in between.
    found = db.query(
        f"""WITH RECURSIVE walk(digest, step) AS (
                SELECT CAST(%(after)s AS text), 0 UNION ALL
                SELECT (
                    SELECT fair_digest {_jobs_of(line)} AND fair_digest > walk.digest
                    ORDER BY fair_digest, id LIMIT 1
                ), step + 1 FROM walk WHERE digest IS NOT NULL AND step < %(limit)s
            ) SELECT digest FROM walk WHERE step > 0 AND digest IS NOT NULL ORDER BY step""",
        params | {"after": after, "limit": limit},
        prepare=Prepare.IF_DEDICATED,
    )
    return [digest for (digest,) in found]


def _lock_jobs(line: Line, params: dict[str, Any], rows: list[Any]) -> list[tuple[int, str]]:
    sql = db.dialect()
    # With `=`, the planner may look for them among all jobs, in the order of their ids.
    first = f"""SELECT id {_jobs_of(line)}
            AND fair_digest <= v.digest AND (fair_digest, id) > (v.digest, v.after)
        ORDER BY fair_digest, id LIMIT %(limit)s {sql.skip_locked}"""
    keys = sql.rows(digest="text", after="bigint")
    jobs = (
        f"LATERAL ({first}) AS job" if sql is POSTGRES else f"{JOB} AS job ON job.id IN ({first})"
    )
    statement = f"SELECT job.id, v.digest FROM {keys} CROSS JOIN {jobs}"
    return db.query(statement, params, rows, Prepare.IF_DEDICATED)


def _jobs_of(line: Line) -> str:
    return f"""FROM {JOB} {db.dialect().indexed_by(line.index_name)}
        WHERE fair_digest IS NOT NULL AND {line.condition} AND priority = %(priority)s"""
