"""Redact a job's stored values. They reach a person through this module alone."""

from collections.abc import Iterable
from typing import Any

from ..models import Effect, Job
from ..payloads import encoding
from ..payloads.arguments import Arguments, without_secrets
from ..payloads.redaction import Redactor
from ..policy.definitions import find_definition

ARGUMENT_FIELDS = ("payload", "secrets", "original_payload", "original_secrets")
LARGE_FIELDS = (*ARGUMENT_FIELDS, "result", "checkpoint", "metadata", "envelope", "log")
# Characters of each stored value that a page, a command or an export shows.
SHOWN = 10_000


def arguments_of(job: Job, limit: int) -> Any:
    """Return a job's redacted arguments by name, cut to about `limit` characters."""
    versions, redactor = opened(job)
    return redactor.value(versions[0].by_name(), limit)


def values_of(job: Job, limit: int) -> dict[str, Any]:
    """Return a job's redacted arguments and other values, each cut to about `limit` characters."""
    versions, redactor = opened(job)
    named = zip(("arguments", "original_arguments"), versions, strict=False)
    stored = {"result": job.result, "checkpoint": job.checkpoint, "metadata": job.metadata}
    return {
        **{name: redactor.value(arguments.by_name(), limit) for name, arguments in named},
        **{name: stored_value(text, redactor, limit) for name, text in stored.items() if text},
    }


def effects_of(job: Job, effects: Iterable[Effect], limit: int) -> list[dict[str, Any]]:
    redactor = opened(job)[1]
    return [
        {
            "name": effect.name,
            "state": effect.state,
            "key": effect.key,
            "started_at": effect.started_at,
            "note": effect.note,
            "result": stored_value(effect.result, redactor, limit),
        }
        for effect in effects
    ]


def stored_value(text: str, redactor: Redactor, limit: int) -> Any:
    # The value is never decrypted, because the redactor does not know a secret that was erased from
    # the job.
    return redactor.value(encoding.load(without_secrets(text)), limit)


def opened(job: Job) -> tuple[list[Arguments], Redactor]:
    """
    Return a job's decrypted arguments, and a redactor for the secrets in them.

    The list has the current arguments and, after an edit, those that were enqueued.
    """
    stored = [(job.payload, job.secrets)]
    if job.original_payload:
        stored.append((job.original_payload, job.original_secrets))
    # The answer is cached on the job, because reading megabytes of JSON twice would double a page's
    # time.
    if vars(job).get("_opened_from") != stored:
        versions = [Arguments.load_what_can_be(*texts) for texts in stored]
        redactor = Redactor.joined(map(find_definition(job.task).redactor, versions))
        vars(job).update(_opened_from=stored, _opened=(versions, redactor))
    return vars(job)["_opened"]  # type: ignore[no-any-return]
