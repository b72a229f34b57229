"""Encrypting stored secrets with the newest key, and those that an older release left in clear."""

from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any

from django.db.models import Model, QuerySet

from ..errors import UnknownTask
from ..models import Effect, Event, Job, Key, Schedule
from ..payloads import encoding, encryption
from ..payloads.arguments import Arguments, without_secrets
from ..policy.decoding import UNDECODED
from ..policy.definitions import find_definition
from . import journals

_ENCRYPTED: list[tuple[type[Model], str]] = [
    (Job, "secrets"),
    (Job, "original_secrets"),
    (Job, "envelope"),
    (Job, "metadata"),
    (Job, "checkpoint"),
    (Job, "result"),
    (Effect, "result"),
    (Event, "value"),
    (Key, "arguments"),
    (Schedule, "secrets"),
]
_ARGUMENTS = (("payload", "secrets"), ("original_payload", "original_secrets"))
_VALUES = ("metadata", "checkpoint", "result")
# A dead job is not among these, because it can be replayed.
_OVER = (Job.State.SUCCEEDED, Job.State.SKIPPED, Job.State.CANCELLED)


def rekey() -> Counter[str]:
    """
    Encrypt every stored secret with the newest key, and count what happened.

    The counts are of the values "rekeyed", those that were "unreadable" and so left as they are,
    and the rows that had a secret in clear and are "protected".
    """
    counts = Counter(rekeyed=0, unreadable=0)
    for model, column in _ENCRYPTED:
        rows = model._default_manager.filter(**{f"{column}__startswith": encryption.PREFIX})
        for pk in _ids(rows):
            if (old := rows.filter(pk=pk).values_list(column, flat=True).first()) is None:
                continue
            try:
                new = encryption.encrypt(encryption.decrypt(old), encryption.readable_copy(old))
            except UnknownTask:
                counts["unreadable"] += 1
            else:
                # The value must be unchanged, so that a secret erased meanwhile stays erased.
                counts["rekeyed"] += rows.filter(pk=pk, **{column: old}).update(**{column: new})
    if protected := _protect_all():
        counts["protected"] = protected
    return counts


def _protect_all() -> int:
    """Encrypt or erase the secrets that are stored in clear. Return how many rows changed."""
    secret_args = cache(lambda task: find_definition(task).policy.secret_args)
    changed = 0
    # Rows are read one at a time, because each may take megabytes.
    for pk in _ids(Job.objects.exclude(version=UNDECODED)):
        while job := Job.objects.filter(pk=pk).first():
            try:
                changed += _protect_effects(job, secret_args(job.task))
                changes = _protected_columns(job, secret_args(job.task))
            except (UnknownTask, TypeError, ValueError):
                break  # Its key is missing, which is counted above, or it cannot be loaded.
            if not changes or _update(job, changes, "state", "secrets", "payload"):
                changed += bool(changes)
                break
    # An effect may outlive its job.
    for pk in _ids(Effect.objects.exclude(result="")):
        if effect := Effect.objects.filter(pk=pk).first():
            changed += _protect_effect(effect, Arguments([], {}), is_needed=True)
    for pk in _ids(Schedule.objects.exclude(name=None)):
        if row := Schedule.objects.filter(pk=pk).first():
            with suppress(UnknownTask, TypeError, ValueError):
                arguments = Arguments.load(row.payload, row.secrets)
                payload, secrets = arguments.dump(secret_args(row.task))
                if _shown(payload) != _shown(row.payload):
                    changed += _update(row, {"payload": payload, "secrets": secrets})
    return changed


def _protected_columns(job: Job, secret_args: tuple[str, ...]) -> dict[str, str]:
    """Return the columns that would be different if the job were stored today."""
    is_over = job.state in _OVER
    columns: dict[str, str] = {}
    for payload, secrets in _ARGUMENTS:
        if old := getattr(job, payload):
            new, encrypted = Arguments.load(old, getattr(job, secrets)).dump(secret_args)
            if _shown(new) != _shown(old):
                columns |= {payload: new, secrets: "" if is_over else encrypted}
    arguments = _with_secrets(job, secret_args)
    columns |= {name: _protected(getattr(job, name), arguments) for name in _VALUES}
    if is_over:
        columns["metadata"] = without_secrets(columns["metadata"])
    return {name: text for name, text in columns.items() if text != getattr(job, name)}


def _shown(payload: str) -> str:
    return encoding.to_json(Arguments.load(payload).by_name())


def _protect_effects(job: Job, secret_args: tuple[str, ...]) -> int:
    if not job.has_effects:
        return 0
    # Until its key has succeeded, a later job with that key gets these results.
    is_over = job.state == Job.State.SUCCEEDED or (job.state in _OVER and not job.key_digest)
    arguments = _with_secrets(job, secret_args)
    return sum(_protect_effect(each, arguments, not is_over) for each in journals.of_job(job))


def _protect_effect(effect: Effect, arguments: Arguments, is_needed: bool) -> int:
    if encryption.is_encrypted(effect.result):
        return 0
    result = arguments.protect(effect.result)
    result = result if is_needed else without_secrets(result)
    return result != effect.result and _update(effect, {"result": result})


def _with_secrets(job: Job, secret_args: tuple[str, ...]) -> Arguments:
    """Return a job's arguments as they would load if the job were stored today."""
    return Arguments.load(*Arguments.load(job.payload, job.secrets).dump(secret_args))


def _protected(text: str, arguments: Arguments) -> str:
    return text if encryption.is_encrypted(text) else arguments.protect(text)


def _update(row: Model, changes: dict[str, str], *guards: str) -> int:
    """Write only if a worker or a person has not changed these columns since they were read."""
    unchanged = {name: getattr(row, name) for name in (*changes, *guards)}
    return type(row)._default_manager.filter(pk=row.pk, **unchanged).update(**changes)


def _ids(rows: QuerySet[Any]) -> list[int]:
    return list(rows.values_list("pk", flat=True))
