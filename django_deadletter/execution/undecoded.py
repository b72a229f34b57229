"""The job for a stream's message, made when it arrives or once its decoder has been fixed."""

from contextlib import suppress
from dataclasses import replace

from msgspec.structs import asdict

from ..client import new_jobs
from ..core.records import Claim
from ..models import Tag
from ..payloads.arguments import Arguments
from ..policy import decoding, keys
from ..policy.definitions import Definition
from ..store import db, jobs
from ..store.connections import shared
from ..store.jobs import NewJob


def as_job(definition: Definition, arguments: Arguments) -> NewJob:
    """Return the job for decoded arguments. They are not checked, so a bad one keeps its keys."""
    job = NewJob(*arguments.dump(definition.policy.secret_args))
    add_keys(job, definition, arguments)
    return job


def add_keys(job: NewJob, definition: Definition, arguments: Arguments) -> None:
    policy = definition.policy
    # A message that has arrived is never merged into another.
    rules = keys.rules_of(policy, keys.WITHOUT_UNIQUE)
    if rules or policy.tags or policy.is_limited:
        new_jobs.add_keys(job, definition, arguments, rules)


def as_it_came(definition: Definition, body: decoding.Body, known: Arguments | None) -> NewJob:
    """Return the job for an undecoded message, with an ordering key if `known` gives one."""
    job = NewJob(*decoding.keep(body))
    if known and (rule := definition.policy.ordering_key):
        untagged = replace(definition, policy=replace(definition.policy, tags=()))
        with suppress(Exception):
            new_jobs.add_keys(job, untagged, known, {"ordering_key": rule})
    return job


def store_decoded(claim: Claim, definition: Definition, stored: Arguments) -> None:
    """Decode a job's message and store its keys. The caller then sends it through the gate."""
    arguments = definition.upgraded(stored, claim.version)
    with decoding.refusals(definition.policy):
        job = as_job(definition, arguments)
    columns = {name: v for name, v in asdict(job).items() if name not in ("tags", "metadata")}
    with shared.borrow(), db.transaction():
        jobs.update_held(claim, version=definition.policy.version, **columns)
        Tag.objects.bulk_create(Tag(job_id=claim.id, name=name) for name in job.tags)
