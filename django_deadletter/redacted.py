"""The only way in which a job's stored values reach a person."""

from collections.abc import Iterable
from typing import Any

from . import encryption, payloads
from .arguments import Arguments
from .models import Effect, Job
from .policy.definitions import find_definition
from .redaction import MASK, Redactor

LARGE_FIELDS = (
    "payload",
    "secrets",
    "original_payload",
    "original_secrets",
    "result",
    "checkpoint",
    "metadata",
)


def values_of(job: Job, limit: int) -> dict[str, Any]:
    """Its arguments by name and whatever else it holds, each cut to about `limit` characters."""
    arguments = Arguments.load_what_can_be(job.payload, job.secrets)
    redactor = find_definition(job.task).redactor(arguments)
    stored = {"result": job.result, "checkpoint": job.checkpoint, "metadata": job.metadata}
    return {
        "arguments": redactor.value(arguments.by_name(), limit),
        **{name: stored_value(text, redactor, limit) for name, text in stored.items() if text},
    }


def effects_of(job: Job, effects: Iterable[Effect], limit: int) -> list[dict[str, Any]]:
    arguments = Arguments.load_what_can_be(job.payload, job.secrets)
    redactor = find_definition(job.task).redactor(arguments)
    return [
        {
            "name": effect_name(effect.name, redactor),
            "state": effect.state,
            "key": effect.key,
            "started_at": effect.started_at,
            "note": effect.note,
            "result": stored_value(effect.result, redactor, limit),
        }
        for effect in effects
    ]


def effect_name(name: str, redactor: Redactor | None = None) -> str:
    # A task may build it from an argument, such as an address.
    return (redactor or Redactor()).text(name, 200)


def stored_value(text: str, redactor: Redactor, limit: int) -> Any:
    # It was encrypted for repeating a secret, which may since have been erased from the job.
    return MASK if encryption.is_encrypted(text) else redactor.value(payloads.load(text), limit)
