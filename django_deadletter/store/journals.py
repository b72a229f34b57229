"""Which entries make up a job's journal. `effects` and `entries` write them."""

from collections.abc import Collection, Iterable, Sequence
from uuid import uuid4

from django.db.models import CharField, Exists, OuterRef, QuerySet, Value
from django.db.models.functions import Concat

from ..core.records import Claim
from ..models import Effect, Job
from ..models.base import InstantField
from ..payloads import encryption
from . import db
from .connections import shared
from .db import EFFECT, JOB, Prepare
from .transitions import Moved

# The columns that an attempt reads. It leaves the times to the database.
_READ = [field.attname for field in Effect._meta.fields if not isinstance(field, InstantField)]


def owner_of(job: Job | Claim | Moved) -> str:
    """Return the `Effect.owner` of a job's effects."""
    return job.key_digest or f"job:{job.id}"


def task_names(job: Job | Claim, names: Collection[str]) -> set[str]:
    """Return the tasks whose effects count as a job's. `names` are its task's in today's code."""
    return {job.task, *job.key_scope.split(), *names}


def of_job(job: Job | Claim, names: Collection[str] = ()) -> QuerySet[Effect]:
    """Return a job's effects, oldest first. `names` are its task's in the running code."""
    found = Effect.objects.filter(owner=owner_of(job), task__in=task_names(job, names)).order_by(
        "pk"
    )
    if job.key_digest:
        return found
    # Until the job has begun an effect, any under its id are those of an earlier job.
    return found.filter(Exists(Job.objects.filter(pk=job.id, has_effects=True)))


def in_doubt_of(some: Iterable[Job | Claim]) -> QuerySet[Effect]:
    """Return the effects that are begun and not finished under these jobs' owners, of any task."""
    return Effect.objects.filter(
        owner__in=[owner_of(job) for job in some], state=Effect.State.STARTED
    )


def disown(job_ids: Collection[int]) -> None:
    """
    Detach the effects that are stored under these jobs' ids, if the job has begun none itself.

    An effect outlives its job, and a database that was moved or restored gives out ids again.
    """
    if job_ids:
        new = Job.objects.filter(pk=OuterRef("job_id"), has_effects=False)
        stale = Effect.objects.filter(Exists(new), owner__in=[f"job:{pk}" for pk in job_ids])
        stale.update(owner=Concat("owner", Value(f":{uuid4().hex}"), output_field=CharField()))


@shared.borrow()
def read(claim: Claim, names: Collection[str]) -> list[Effect]:
    """Return `of_job` as a list, for its own attempt. It is SQL, as each wake-up waits for it."""
    rows = db.query(
        f"""SELECT {", ".join(_READ)} FROM {EFFECT} WHERE owner = %(owner)s
            AND (%(has_key)s OR (SELECT has_effects FROM {JOB} WHERE id = %(id)s))""",
        {"owner": owner_of(claim), "has_key": bool(claim.key_digest), "id": claim.id},
        prepare=Prepare.IF_DEDICATED,
    )
    tasks, alias = task_names(claim, names), db.connection().alias
    found = (Effect.from_db(alias, _READ, row) for row in sorted(rows))
    return [effect for effect in found if effect.task in tasks]


@shared.borrow()
def first_name(found: QuerySet[Effect]) -> str | None:
    """Return the name of the first of these effects, or None if there is none."""
    return found.values_list("name", flat=True).first()


def may_skip_reading(claim: Claim) -> bool:
    """Return whether the job is unlikely to have effects, and `begin` can check that."""
    return not (claim.has_effects or claim.key_was_used) and db.dialect() is db.POSTGRES


def may_find_stale(claim: Claim) -> bool:
    """Return whether any effects under the job's owner would be an earlier job's."""
    return not (claim.has_effects or claim.key_digest)


def erase_secrets(succeeded: Sequence[Moved], given_up: Sequence[Moved]) -> None:
    """
    Erase the secrets in the results that no job can need again.

    A job that was skipped or cancelled leaves its effects to the next one with its key.
    """
    done = [job for job in succeeded if job.has_effects or job.key_digest]
    done += (job for job in given_up if job.has_effects and not job.key_digest)
    if done:
        db.query(
            f"""UPDATE {EFFECT} SET result = {encryption.readable_copy_sql("result")}
                FROM {db.dialect().rows(job_owner="text", job_task="text")}
                WHERE owner = job_owner AND task = job_task
                    AND substr(result, 1, 1) = '{encryption.PREFIX}'""",
            rows=[{"job_owner": owner_of(job), "job_task": job.task} for job in done],
        )
