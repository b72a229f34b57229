"""The record of effects. Each write commits by itself, before or after the action."""

from collections.abc import Collection
from uuid import uuid4

from django.db.models import F, QuerySet
from django.db.models.functions import Now

from ..models import Effect, Job
from ..records import Claim
from . import db, jobs
from .transitions import Moved

State = Effect.State


def owner_of(job: Job | Claim | Moved) -> str:
    return job.key_digest or f"job:{job.id}"


def of_job(job: Job | Claim, names: Collection[str] = ()) -> QuerySet[Effect]:
    """`names` are those that its task has in the running code."""
    tasks = {job.task, *job.key_scope.split(), *names}
    return Effect.objects.filter(owner=owner_of(job), task__in=tasks).order_by("pk")


def find(claim: Claim, names: Collection[str], digest: str) -> Effect | None:
    # After a rename there may be one for each name of the task. The most that is known decides.
    order = [State.DONE, State.STARTED, State.NOT_PERFORMED]
    found = of_job(claim, names).filter(name_digest=digest)
    return min(found, key=lambda effect: order.index(State(effect.state)), default=None)


def age(effect: Effect) -> float:
    table, sql = Effect._meta.db_table, db.dialect()
    statement = f"SELECT {sql.age('started_at')} FROM {table} WHERE id = %(id)s"
    return float(db.query(statement, {"id": effect.pk})[0][0])


def begin(
    claim: Claim, name: str, digest: str, found: Effect | None, can_settle_itself: bool
) -> Effect | None:
    """Commit "started", if the claim holds. None means that `found` has changed meanwhile."""
    start = {"job_id": claim.id, "token": claim.token, "can_settle_itself": can_settle_itself}
    with db.transaction():
        jobs.update_held(claim, has_effects=True)
        claim.has_effects = True
        if found is None:
            job = Job.objects.filter(pk=claim.id).values_list("idempotency_key", flat=True)
            new = {
                **start,
                "state": State.STARTED,
                "key": str(uuid4()),
                "name": name,
                "idempotency_key": job.get(),
            }
            effect, created = Effect.objects.get_or_create(
                new, owner=owner_of(claim), task=claim.task, name_digest=digest
            )
            return effect if created else None
        unchanged = Effect.objects.filter(pk=found.pk, state=found.state, token=found.token)
        # A start that certainly did nothing does not count towards `repeat_within`.
        started_at = F("started_at") if found.state == State.STARTED else Now()
        changed = unchanged.update(
            **start,
            state=State.STARTED,
            starts=F("starts") + 1,
            started_at=started_at,
            state_changed_at=Now(),
            note="",
        )
        return found if changed else None


def finish(effect: Effect, result: str, note: str) -> None:
    """Not fenced: that it happened is true even if the job now belongs to someone else."""
    Effect.objects.filter(pk=effect.pk).exclude(state=State.DONE).update(
        state=State.DONE, result=result, note=note, state_changed_at=Now()
    )


def withdraw(effect: Effect, claim: Claim) -> None:
    """This claim's start certainly did nothing. A later claim's start is left as it is."""
    Effect.objects.filter(pk=effect.pk, state=State.STARTED, token=claim.token).update(
        state=State.NOT_PERFORMED, state_changed_at=Now()
    )
