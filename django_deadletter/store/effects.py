"""The record of effects. Each write commits by itself, before or after the action."""

from collections.abc import Collection, Sequence
from typing import Any
from uuid import UUID, uuid4

from django.db.models import CharField, Exists, F, OuterRef, QuerySet, Value
from django.db.models.functions import Concat, Now
from django.utils.crypto import salted_hmac

from ..core.records import Claim
from ..models import Effect, Job
from ..payloads import encryption
from . import db, jobs, key_uses
from .transitions import Moved

State = Effect.State


def owner_of(job: Job | Claim | Moved) -> str:
    """Return the `Effect.owner` of a job's effects."""
    return job.key_digest or f"job:{job.id}"


def of_job(job: Job | Claim, names: Collection[str] = ()) -> QuerySet[Effect]:
    """Return a job's effects, oldest first. `names` are its task's in the running code."""
    tasks = {job.task, *job.key_scope.split(), *names}
    found = Effect.objects.filter(owner=owner_of(job), task__in=tasks).order_by("pk")
    if job.key_digest:
        return found
    # Until the job has begun an effect, any under its id are those of an earlier job.
    return found.filter(Exists(Job.objects.filter(pk=job.id, has_effects=True)))


def disown(job_ids: Collection[int]) -> None:
    """
    Detach the effects that are stored under these jobs' ids, if the job has begun none itself.

    An effect outlives its job, and a database that was moved or restored gives out ids again.
    """
    if job_ids:
        new = Job.objects.filter(pk=OuterRef("job_id"), has_effects=False)
        stale = Effect.objects.filter(Exists(new), owner__in=[f"job:{pk}" for pk in job_ids])
        stale.update(owner=Concat("owner", Value(f":{uuid4().hex}"), output_field=CharField()))


def age(effect: Effect) -> float:
    """Return the seconds since the effect's `started_at`."""
    table, sql = Effect._meta.db_table, db.dialect()
    statement = f"SELECT {sql.age('started_at')} FROM {table} WHERE id = %(id)s"
    return float(db.query(statement, {"id": effect.pk})[0][0])


def begin(claim: Claim, effect: Effect, key_use: str) -> Effect | None:
    """
    Commit "started" for a new or a stored effect, if the claim holds.

    Return None if the effect has changed meanwhile. A `key_use` is stored with the start.
    """
    with db.transaction():
        if not (claim.has_effects or claim.key_digest):
            disown([claim.id])
        jobs.update_held(claim, has_effects=True)
        if key_use:
            key_uses.write_for(claim, key_use)
        began = _start_again(claim, effect) if effect.pk else _start_new(claim, effect)
    claim.has_effects = True
    return began


def _start_new(claim: Claim, effect: Effect) -> Effect | None:
    label = Job.objects.values_list("idempotency_key", flat=True).get(pk=claim.id)
    new = _started_columns(claim, effect) | {"name": effect.name, "named_by": effect.named_by}
    new |= {"key": _provider_key(claim, effect), "idempotency_key": label}
    stored, is_new = Effect.objects.get_or_create(
        new, owner=owner_of(claim), task=claim.task, name_digest=effect.name_digest
    )
    return stored if is_new else None


def _start_again(claim: Claim, effect: Effect) -> Effect | None:
    changes = _started_columns(claim, effect) | {
        "starts": F("starts") + 1,
        "renews_key": False,
        "state_changed_at": Now(),
        "settled_at": None,
        "note": "",
        "refusal": "",
        "named_by": effect.named_by,
    }
    if effect.state == State.NOT_PERFORMED:
        # A start that certainly did nothing does not count towards `repeat_within`.
        changes["started_at"] = Now()
        if effect.renews_key:
            effect.key, effect.was_in_doubt = _provider_key(claim, effect), False
            changes |= {"key": effect.key, "was_in_doubt": False}
    unchanged = Effect.objects.filter(pk=effect.pk, state=effect.state, token=effect.token)
    return effect if unchanged.update(**changes) else None


def _provider_key(claim: Claim, effect: Effect) -> str:
    """
    Make a UUID that nobody can predict, and that no other site or start has.

    It is derived and not random, so that a job which a restored backup brings back asks the
    provider with the key that it used before.
    """
    start = claim.id, round(claim.enqueued_at, 3), effect.name_digest, effect.key
    digest = salted_hmac("django_deadletter.provider_key", repr(start), algorithm="sha256").digest()
    return str(UUID(bytes=digest[:16], version=4))


def _started_columns(claim: Claim, effect: Effect) -> dict[str, Any]:
    return {
        "state": State.STARTED,
        "job_id": claim.id,
        "token": claim.token,
        **_settling_columns(effect),
    }


def _settling_columns(effect: Effect) -> dict[str, Any]:
    return {"can_settle_itself": effect.can_settle_itself, "settles_within": effect.settles_within}


def note_terms(effect: Effect) -> None:
    """Store whether, and for how long, the running code could settle this doubt by itself."""
    Effect.objects.filter(pk=effect.pk).update(**_settling_columns(effect))


def finish(effect: Effect, result: str, note: str, is_suspect: bool) -> None:
    """
    Record that an effect happened, over whatever a person has said of it.

    The claim does not fence this, because it is true even if the job belongs to another worker. The
    effect `is_suspect` if its function returned although every request was refused.
    """
    Effect.objects.filter(pk=effect.pk).exclude(state=State.DONE, settled_at=None).update(
        state=State.DONE,
        result=result,
        note=note,
        state_changed_at=Now(),
        settled_at=None,
        was_in_doubt=is_suspect,
    )


def withdraw(effect: Effect, claim: Claim, renews_key: bool = False) -> None:
    """Record that this claim's start did nothing. A later claim's start is left as it is."""
    Effect.objects.filter(pk=effect.pk, state=State.STARTED, token=claim.token).update(
        state=State.NOT_PERFORMED, renews_key=renews_key, state_changed_at=Now()
    )


def erase_secrets(succeeded: Sequence[Moved], given_up: Sequence[Moved]) -> None:
    """
    Erase the secrets in the results that no job can need again.

    A job that was skipped or cancelled leaves its effects to the next one with its key.
    """
    done = [job for job in succeeded if job.has_effects or job.key_digest]
    done += (job for job in given_up if job.has_effects and not job.key_digest)
    if done:
        db.query(
            f"""UPDATE {Effect._meta.db_table} SET result = {encryption.readable_copy_sql("result")}
                FROM {db.dialect().rows(job_owner="text", job_task="text")}
                WHERE owner = job_owner AND task = job_task
                    AND substr(result, 1, 1) = '{encryption.PREFIX}'""",
            rows=[{"job_owner": owner_of(job), "job_task": job.task} for job in done],
        )
