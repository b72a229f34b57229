"""Comparing a job's arguments with those that its idempotency key was used with before."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..core.records import Claim
from ..core.text import as_json
from ..errors import KeyConflict
from ..models import Job
from ..models.effect import HAS_BEGUN
from ..payloads import encoding
from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor
from ..policy.definitions import Definition
from ..store import journals, key_uses
from ..store.connections import shared
from ..store.key_uses import Call, KeyUse

# Characters of each value that people are shown.
_SHOWN = 300
# A bridge stores the `repr` of an object that JSON cannot hold, which may have its address.
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_ABSENT = object()


class Difference(NamedTuple):
    """One argument, with both values as redacted JSON."""

    name: str
    earlier: str
    own: str


class KeyCheck:
    """Compares one job's arguments with the earlier use of its idempotency key."""

    def __init__(self, claim: Claim, definition: Definition) -> None:
        self._claim, self._definition = claim, definition

    def check(self) -> None:
        """Raise `KeyConflict` if something has been done under the key with other arguments."""
        if self.earlier and (found := self.differences()):
            lines = (f"{d.name}: {d.earlier} then, and {d.own} now" for d in found)
            raise KeyConflict(
                f"Job {self.earlier.job} used this idempotency key with other arguments, so "
                f"nothing ran. {'; '.join(lines)}.",
                reason=f"its key was used with other arguments: {', '.join(d.name for d in found)}",
            )

    def differences(self) -> list[Difference]:
        """Return the arguments that differ, or none if any version of the two calls matches."""
        if not self.earlier or self._is_own or any(map(self._matches, self._calls)):
            return []
        differing = dict(self._differing(self.earlier.calls[-1], self._calls[-1]))
        earlier_secrets = Redactor.for_arguments(self.earlier.calls[-1].passed)
        redactor = Redactor.joined([self._definition.redactor(self._arguments), earlier_secrets])

        def shown(name: str, value: Any) -> str:
            return as_json(*redactor.value({name: value}, _SHOWN).values())

        return [
            Difference(redactor.text(name), shown(name, earlier), shown(name, own))
            for name, (earlier, own) in differing.items()
        ]

    def to_store(self) -> str:
        """Return the text of the key's use from now on, or "" if the stored one stays."""
        claim = self._claim
        if not self.earlier:
            return KeyUse(claim.id, claim.enqueued_at, self._calls).dump()
        if self._matches(current := self._calls[-1]):
            return ""
        return replace(self.earlier, calls=[*self.earlier.calls, current]).dump()

    @cached_property
    def earlier(self) -> KeyUse | None:
        """The key's stored use, if that job succeeded or left an entry done or in doubt."""
        claim = self._claim
        if not claim.key_was_used:
            return None
        begun = journals.of_job(claim, self._definition.names).filter(HAS_BEGUN)
        with shared.borrow():
            return key_uses.read(claim) if claim.duplicate_of or begun.exists() else None

    @property
    def _is_own(self) -> bool:
        use, claim = self.earlier, self._claim
        # The times may differ by a second, because moving a database can round them.
        return bool(
            use
            and use.job == claim.id
            and abs(use.enqueued_at - claim.enqueued_at) < 1
            and not claim.duplicate_of
        )

    @cached_property
    def _arguments(self) -> Arguments:
        return Arguments.load_what_can_be(self._claim.payload or "", self._claim.secrets or "")

    @cached_property
    def _calls(self) -> list[Call]:
        """The job's arguments as they were enqueued, if they have been edited, and as they are."""
        versions = [(self._arguments, self._claim.version)]
        if self._claim.is_edited:
            columns = "original_payload", "original_secrets", "original_version"
            with shared.borrow():
                payload, secrets, version = Job.objects.values_list(*columns).get(pk=self._claim.id)
            versions.insert(
                0, (Arguments.load_what_can_be(payload, secrets), version or self._claim.version)
            )
        secret_args = self._definition.policy.secret_args
        calls = [Call.of(arguments, version, secret_args) for arguments, version in versions]
        for call in calls:
            for name, default in self._definition.with_defaults(Arguments([], {})).items():
                if name not in call.passed and name not in secret_args:
                    with suppress(TypeError, ValueError):  # A default that JSON cannot hold.
                        call.defaults[name] = encoding.normalize(default, name)
        return calls

    def _matches(self, call: Call) -> bool:
        assert self.earlier
        return any(not any(self._differing(earlier, call)) for earlier in self.earlier.calls)

    def _differing(self, earlier: Call, own: Call) -> Iterator[tuple[str, tuple[Any, Any]]]:
        policy, both = self._definition.policy, (earlier, own)
        skipped = {*earlier.secret, *own.secret, *policy.secret_args, *policy.idempotency_ignores}
        old, new = passed = [self._upgraded(call) for call in both]
        if old is None or new is None:
            return
        # A default counts against a value that was passed. Two defaults differ only by a deploy.
        for name in old | new:
            values = [
                (call.defaults | (given or {})).get(name, _ABSENT)
                for call, given in zip(both, passed, strict=True)
            ]
            if name not in skipped and _ABSENT not in values and not self._is_same(name, *values):
                yield name, (values[0], values[1])

    def _upgraded(self, call: Call) -> dict[str, Any] | None:
        """Return a call's arguments for today's code, or None if `upgrade` needs its secrets."""
        if call.version >= self._definition.policy.version:
            return call.passed
        with suppress(Exception):
            stored = Arguments([], deepcopy(call.passed))
            return self._definition.upgraded(stored, call.version).by_name()
        return None

    def _is_same(self, name: str, earlier: Any, own: Any) -> bool:
        texts = {_ADDRESS.sub("", encoding.to_json(value)) for value in (earlier, own)}
        if earlier == own or len(texts) == 1:
            return True
        # One value may have several texts, such as 19.9 and 19.90, or one instant in two zones.
        typed = [self._definition.as_hinted((), {name: value})[1] for value in (earlier, own)]
        return typed[0] == typed[1]
