"""The only way in which a job's stored values reach a person."""

from typing import Any

from . import payloads
from .models import Job
from .policy.definitions import find_definition
from .redaction.spans import MASK

LARGE_FIELDS = ("payload", "result", "checkpoint", "metadata")


def values_of(job: Job, limit: int) -> dict[str, Any]:
    """Its arguments by name and whatever else it holds, each cut to about `limit` characters."""
    definition = find_definition(job.task)
    try:
        arguments = definition.by_name(*payloads.load_arguments(job.payload))
    except (LookupError, TypeError, ValueError):
        # Without the arguments, nobody can tell which of the other values echo a secret.
        return {"arguments": MASK}
    stored = {"result": job.result, "checkpoint": job.checkpoint, "metadata": job.metadata}
    values = {"arguments": arguments} | {k: payloads.load(v) for k, v in stored.items() if v}
    redactor = definition.redactor(arguments)
    return {name: redactor.value(value, limit) for name, value in values.items()}
