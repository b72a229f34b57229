"""
Finding jobs that wait for each other.

A parent keeps its keys while it waits for its members, and a blocked job waits for its key. So two
parents wait for ever if each has a member that needs the other's key.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from ...models import Job, Key
from .. import db
from ..db import JOB, MEMBER
from ..gate.rules.ordering import earliest_sql
from ..sets import id_set

# The ids of the jobs that each job waits for.
_Graph = dict[int, set[int]]


def parents_by_task() -> dict[str, list[int]]:
    """Return by task the ids of the parents in such a circle, oldest first."""
    ahead = _jobs_ahead()
    # Every circle passes through a key, so the search begins with the jobs that have one.
    graph: _Graph = {}
    parents: dict[int, str] = {}
    newest = set(ahead.values())
    while newest:
        graph |= {pk: set() for pk in newest}
        gathers = {}
        rows = Job.objects.filter(pk__in=id_set(newest))
        for pk, task, key, entry, member in rows.values_list(
            "pk", "task", "blocked_on", "waits_in", "waits_for"
        ):
            if key in ahead:
                graph[pk].add(ahead[key])
            elif entry and member:
                gathers[entry], parents[pk] = pk, task
        for entry, key, parent in _what_members_wait_for(gathers):
            if other := parent or ahead.get(key):
                graph[gathers[entry]].add(other)
        newest = {other for pk in newest for other in graph[pk]} - graph.keys()
    found = defaultdict(list)
    for pk in sorted(_in_circles(graph) & parents.keys()):
        found[parents[pk]].append(pk)
    return found


def _jobs_ahead() -> dict[int, int]:
    """Return for each key that blocked jobs wait for the job that has it, or whose turn it is."""
    kinds = Key.Kind.ORDERING, Key.Kind.IDEMPOTENCY
    keys = Key.objects.filter(check_at__isnull=False, kind__in=kinds)
    ahead, free = {}, []
    for pk, kind, digest, holders in keys.values_list("pk", "kind", "digest", "holders"):
        if holders:
            ahead[pk] = holders[0]
        elif kind == Key.Kind.ORDERING:
            free.append({"id": pk, "digest": digest})
    if free:
        given = db.dialect().rows(id="bigint", digest="text")
        turns = db.query(f"SELECT v.id, ({earliest_sql('v.digest')}) FROM {given}", rows=free)
        ahead |= {pk: job_id for pk, job_id in turns if job_id}
    return ahead


def _what_members_wait_for(gather_ids: Collection[int]) -> list[tuple[int, int, int | None]]:
    """Return each gather's id with each key that blocks a member, or each member that gathers."""
    if not gather_ids:
        return []
    sql = db.dialect()
    # Each member is looked up by itself, because a join would be planned for the time before it.
    of_job = f"FROM {JOB} WHERE id = member.job_id"
    with db.for_large_joins(parallel=False):
        return db.query(
            f"""SELECT DISTINCT gather_id, (SELECT blocked_on {of_job}),
                    (SELECT id {of_job} AND waits_for + 0 IS NOT NULL)
                FROM {MEMBER} AS member
                WHERE gather_id {sql.among(f"SELECT id FROM {sql.rows(id='bigint')}")}""",
            rows=[{"id": pk} for pk in gather_ids],
        )


def _in_circles(graph: _Graph) -> set[int]:
    """Return the jobs that both wait for a circle and are waited for by one."""
    waited_for_by: _Graph = {pk: set() for pk in graph}
    for pk, others in graph.items():
        for other in others:
            waited_for_by[other].add(pk)
    return _never_ready(graph) & _never_ready(waited_for_by)


def _never_ready(graph: _Graph) -> set[int]:
    left, sorter = set(graph), TopologicalSorter(graph)
    with suppress(CycleError):  # It still sorts what no circle holds up.
        sorter.prepare()
    while ready := sorter.get_ready():
        sorter.done(*ready)
        left.difference_update(ready)
    return left
