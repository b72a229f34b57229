"""The arguments that an idempotency key was used with. They outlive the job, encrypted."""

from contextlib import suppress
from typing import Any, Self

import msgspec
from django.db.models import QuerySet
from msgspec import Struct

from ..core.records import Claim
from ..errors import UnknownTask
from ..models import Job, Key
from ..payloads import encoding, encryption
from ..payloads.arguments import Arguments
from ..payloads.redaction import MASK

# Stands in for a use whose arguments are not kept. Later jobs still read the key's journal.
UNKNOWN = "null"


class Call(Struct):
    """One set of arguments by name, as JSON. A declared secret has only a mask."""

    version: int
    passed: dict[str, Any]
    secret: list[str]
    # The parameters that were left out, as the task's code had them.
    defaults: dict[str, Any] = {}

    @classmethod
    def of(cls, arguments: Arguments, version: int, secret_args: tuple[str, ...] = ()) -> Self:
        passed = arguments.by_name()
        secret = sorted(passed.keys() & {*arguments.secret, *secret_args})
        return cls(version, passed | dict.fromkeys(secret, MASK), secret)


class KeyUse(Struct):
    """The job that used a key, with its arguments before and after any edit."""

    job: int
    # It tells the job from a later one that has its id.
    enqueued_at: float
    calls: list[Call]

    def dump(self) -> str:
        calls = list(map(msgspec.structs.asdict, self.calls))
        return encryption.encrypt(encoding.to_json([self.job, self.enqueued_at, calls]))

    @classmethod
    def load(cls, text: str) -> Self | None:
        """Decrypt a stored use. Return None if there is none, or if its encryption key is gone."""
        with suppress(UnknownTask):
            if stored := encoding.load(text):
                return cls(stored[0], stored[1], [Call(**call) for call in stored[2]])
        return None


def keys_of(job: Job | Claim) -> QuerySet[Key]:
    """Return the rows of a job's idempotency key: one for each name of its task."""
    return Key.objects.filter(digest=job.key_digest, task__in=job.key_scope.split())


def read(claim: Claim) -> KeyUse | None:
    """Return the latest use of a job's idempotency key."""
    used = keys_of(claim).exclude(arguments="").order_by("-used_at")
    return KeyUse.load(used.values_list("arguments", flat=True).first() or "")


def exists(digest: str) -> bool:
    """Return whether a stored key or a stored job has this digest."""
    jobs = Job.objects.filter(key_digest=digest, key_digest__gt="")
    return Key.objects.filter(digest=digest).exists() or jobs.exists()


def write_for(job: Job | Claim, text: str) -> None:
    """Store a dumped `KeyUse` with a job's idempotency key."""
    keys_of(job).update(arguments=text)


def is_plain_duplicate(claim: Claim, stored: str) -> bool:
    """Return whether a job is known to match its key's use, without running its task's code."""
    if (use := KeyUse.load(stored)) is None:
        return True
    arguments = Arguments.load_what_can_be(claim.payload or "", claim.secrets or "")
    own = Call.of(arguments, claim.version)
    is_same = ((call.version, call.passed) == (own.version, own.passed) for call in use.calls)
    return claim.payload is not None and any(is_same)
