"""The rules of an `ordering_key`."""

from collections.abc import Iterable

from django.db.models import Q, QuerySet

from ....core.records import Claim
from ....models import Job
from ....models.deadletter import UNCLOSED
from ... import db
from ...db import JOB
from .base import FINAL_ENDINGS, LockedKey


class OrderingKey(LockedKey):
    """
    Lets its jobs run one at a time, in the order of their ids.

    It uses `holders` (the job whose turn has begun) and `last_job` (the highest id that has
    passed). A dead job keeps the key until a person replays it or closes its dead letter.
    """

    reason = "an earlier job with its ordering key comes first"
    released_by = FINAL_ENDINGS
    still_holds = Q(finished_at=None) | Q(dead_letter__state__in=UNCLOSED)

    # The id of the job whose turn it is. `load_turns` sets it.
    turn: int | None = None

    def lets_pass(self, claim: Claim, now: float) -> bool:
        return claim.id == self.turn

    def take(self, job_id: int, now: float) -> None:
        super().take(job_id, now)
        self.row.last_job = max(self.row.last_job or 0, job_id)

    def jobs_to_wake(self, now: float) -> tuple[QuerySet[Job], float]:
        job = Job.objects.filter(state=Job.State.BLOCKED, blocked_on=self.row.pk, id=self.turn or 0)
        return job, int(job.exists())

    def backlog(self) -> tuple[str, str]:
        return "order_digest", self.row.digest

    def blocks_in_bulk(self, job_id: int) -> bool:
        return job_id != self.turn


def load_turns(keys: Iterable[LockedKey]) -> None:
    """Set the `turn` of each ordering key: its holder, or else its earliest unfinished job."""
    free = {}
    for key in OrderingKey.among(keys):
        if key.row.holders:
            # A holder keeps its turn, also when an earlier job commits late or is replayed.
            key.turn = key.row.holders[0]
        else:
            free[key.row.pk] = key
    if free:
        earliest = db.query(
            f"""SELECT v.id, (
                    SELECT min(id) FROM {JOB}
                    WHERE order_digest = v.digest AND order_digest > '' AND finished_at IS NULL
                ) FROM {db.dialect().rows(id="bigint", digest="text")}""",
            rows=[{"id": pk, "digest": key.row.digest} for pk, key in free.items()],
        )
        for pk, job_id in earliest:
            free[pk].turn = job_id
