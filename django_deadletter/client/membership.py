"""Making the jobs that a gather's function enqueues its members."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property

from ..store import db, members
from ..store.jobs import NewJob


class Gathering:
    """A gather whose function is running."""

    def __init__(self, entry_id: int, job_id: int) -> None:
        self._entry_id, self._job_id = entry_id, job_id
        self._connection = db.connection()

    def check(self, job: NewJob) -> None:
        """Refuse a member that would wait for a key which a job that waits for it holds."""
        if not (job.key_digest or job.order_digest):
            return
        wanted = {(job.key_digest, task) for task in job.key_scope.split()} | {
            (job.order_digest, "")
        }
        if not wanted.isdisjoint(self._held_keys):
            raise ValueError(
                "A gather's member needs an idempotency key or an ordering key that its parent or "
                "an ancestor holds, so each would wait for the other. Give it another key."
            )

    def add(self, job_ids: Sequence[int]) -> None:
        members.add(self._entry_id, job_ids)

    @cached_property
    def _held_keys(self) -> set[tuple[str, str]]:
        held = set()
        ancestors = members.with_ancestors(self._job_id)
        for key, order, scope in ancestors.values_list("key_digest", "order_digest", "key_scope"):
            held |= {(key, task) for task in scope.split()} | {(order, "")}
        return {(digest, task) for digest, task in held if digest}


gathering: ContextVar[Gathering | None] = ContextVar("django_deadletter.gathering", default=None)


def current() -> Gathering | None:
    """Return the gather whose transaction this thread enqueues in, if there is one."""
    found = gathering.get()
    return found if found and found._connection is db.connection() else None
