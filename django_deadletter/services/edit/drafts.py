"""A dead job's arguments as a person may edit them, and the checks that an edit has to pass."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ...core.text import one_line
from ...errors import UnknownTask
from ...models import Job
from ...models.effect import HAS_BEGUN
from ...payloads import encoding
from ...payloads.arguments import Arguments
from ...payloads.envelopes import Envelope
from ...payloads.redaction import Redactor
from ...policy import decoding, keys
from ...policy.definitions import Definition, find_definition, load_definition, words_of
from ...store import journals
from ...store.dead_letters.letter_effects import WAITS
from .. import redacted
from ..exceptions import Refused
from . import masks
from .changes import ABSENT


class BadEdit(Refused):
    """An edit was refused. The text holds no secret, and `argument` names the one at fault."""

    def __init__(self, problem: str, argument: str = "") -> None:
        super().__init__(problem)
        self.argument = argument


@dataclass(frozen=True)
class Draft:
    """A dead job's arguments, before or after an edit that has not been saved."""

    job: Job
    definition: Definition
    # They are upgraded to the running version, but not checked: they may be what is wrong.
    arguments: Arguments

    @classmethod
    def of(cls, job: Job) -> Self:
        if job.version == decoding.UNDECODED:
            raise BadEdit(_("Its message has not been decoded. Fix the decoder, and replay it."))
        try:
            definition = load_definition(job.task)
            stored = Arguments.load(job.payload, job.secrets)
            return cls(job, definition, definition.upgraded(stored, job.version))
        except Exception as error:  # An upgrade is the project's code.
            stored = Arguments.load_what_can_be(job.payload, job.secrets)
            problem = find_definition(job.task).redactor(stored).text(str(error), 1000)
            text = _("It cannot be edited, because it cannot be loaded. %(error)s")
            raise BadEdit(text % {"error": f"{type(error).__name__}: {problem}"}) from None

    @cached_property
    def redactor(self) -> Redactor:
        return self.definition.redactor(self.arguments)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The arguments by name, with ABSENT for a parameter that could be passed and is not."""
        parameters = self.definition.signature.parameters.values()
        named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        return dict.fromkeys(named, ABSENT) | self.arguments.by_name()

    @cached_property
    def _opaque(self) -> list[str]:
        try:
            return Envelope.load(self.job.envelope).opaque if self.job.envelope else []
        except UnknownTask:
            return list(self.values)

    def has_started_effects(self) -> bool:
        recorded = journals.of_job(self.job, self.definition.names)
        return recorded.filter(HAS_BEGUN).exclude(kind__in=WAITS).exists()

    def shown(self, name: str) -> Any:
        """Return the redacted copy of an argument, which is what a person edits."""
        if (value := self.values[name]) is ABSENT:
            return ABSENT
        return next(iter(self.redactor.value({name: value}, redacted.SHOWN).values()))

    def lock(self, name: str) -> str:
        """Return why this argument cannot be edited, or "" if it can."""
        policy = self.definition.policy
        rule = policy.idempotency_key
        if self.redactor.text(name) != name:
            return _("Its name is masked.")
        if name in self._opaque:
            return _("It is not plain JSON, so it is replayed as it came.")
        if policy.editable is not None:
            return "" if name in policy.editable else _("The task does not list it as editable.")
        if isinstance(rule, str) and name in keys.fields_of(rule):
            return _("The idempotency key is made from it.")
        flow = policy.ordering_key, policy.concurrency_key, policy.debounce and policy.unique_key
        if any(isinstance(rule, str) and name in keys.fields_of(rule) for rule in flow):
            return _("An ordering or concurrency key is made from it.")
        return _("It is a secret.") if name in {*policy.secret_args, *self.arguments.secret} else ""

    def edited(self, typed: Mapping[str, Any]) -> Self:
        """
        Return the checked draft after an edit, or raise `BadEdit`.

        `typed` has the values as a person left them, masks included. ABSENT removes an argument.
        """
        changed = {}
        for name, value in typed.items():
            if name not in self.values:
                label = self.redactor.text(name, 200)
                raise BadEdit(_("The task has no argument %(name)r.") % {"name": label})
            old, new = self.values[name], self._restored(name, value)
            if old is new or (ABSENT not in (old, new) and masks.is_same(old, new)):
                continue
            if lock := self.lock(name):
                raise BadEdit(f"{_('This argument cannot be edited.')} {lock}", name)
            changed[name] = new
        if not changed:
            return self
        after = replace(self, arguments=self._with(changed))
        after._check(changed)
        self._check_key(after, changed)
        self._check_nothing_is_uncovered(after)
        return after

    def stored(self) -> tuple[str, str, list[str]]:
        """Return the payload, the secrets and the tags to store."""
        policy, named = self.definition.policy, self.definition.with_defaults(self.arguments)
        # An upgrade may have moved a secret to another name.
        earlier = Redactor(self.arguments.secret.values())
        echoes = [name for name, v in self.arguments.by_name().items() if earlier.is_echoed_in(v)]
        try:
            texts = self.arguments.dump([*policy.secret_args, *echoes])
            return *texts, keys.tags(policy.tags, named, self.redactor)
        except Exception as error:  # Too large, or a tag function failed.
            raise BadEdit(self._describe(error)) from None

    def _restored(self, name: str, typed: Any) -> Any:
        try:
            if typed is ABSENT:
                return ABSENT
            typed = encoding.normalize(typed, "The value")
            if self.values[name] is ABSENT:
                return masks.new(typed)
            return masks.restore(self.values[name], self.shown(name), typed, self.redactor)
        except masks.TouchedMask as error:
            raise BadEdit(str(error), name) from None
        except (TypeError, ValueError) as error:
            raise BadEdit(self._describe(error), name) from None

    def _with(self, changed: Mapping[str, Any]) -> Arguments:
        if not any(value is ABSENT for value in changed.values()):
            return self.arguments.with_values(changed)
        named = {k: v for k, v in {**self.values, **changed}.items() if v is not ABSENT}
        secret, inherited = self.arguments.secret, self.arguments.inherited
        return replace(self.definition.from_names(named), secret=secret, inherited=inherited)

    def _check(self, changed: Mapping[str, Any]) -> None:
        try:
            # As `enqueue` would, so that a mistyped field or a float is not lost on the way.
            self.definition.as_json((), {k: v for k, v in changed.items() if v is not ABSENT})
            self.definition.check(self.arguments)
        except Exception as error:  # A validator may raise anything.
            problem = self._describe(error)
            at_fault = (name for name in changed if problem.startswith(f"Argument {name!r}"))
            raise BadEdit(problem, next(at_fault, "")) from None

    def _check_key(self, after: Self, changed: Mapping[str, Any]) -> None:
        """Refuse an edit that would change the job's ordering, concurrency or idempotency key."""
        debounced = ["unique_key"] if self.definition.policy.debounce else []
        for option in "ordering_key", "concurrency_key", *debounced:
            if self._digest(self.arguments, option) not in (
                None,
                self._digest(after.arguments, option),
            ):
                text = _("That would change its %(option)s. Enqueue a new job instead.")
                raise BadEdit(text % {"option": option}, next(iter(changed)))
        # The stored key counts too: arguments that no longer fit their task cannot make one.
        kept = {self.job.key_digest, self._digest(self.arguments)} - {None}
        if not self.definition.policy.idempotency_key or self._digest(after.arguments) in kept:
            return
        causes = [n for n in changed if self._digest(self._with({n: changed[n]})) not in kept]
        text = _(
            "Changing %(names)s would change the idempotency key, which makes it different work. "
            "Dismiss this dead letter and enqueue a new job instead."
        )
        causes = causes or list(changed)
        raise BadEdit(text % {"names": ", ".join(causes)}, causes[0])

    def _digest(self, arguments: Arguments, option: str = "idempotency_key") -> str | None:
        """Return a key's digest, "" if there is no key, or None if the key cannot be made."""
        rule = getattr(self.definition.policy, option)
        try:
            key = keys.compute(rule, self.definition.with_defaults(arguments)) if rule else None
        except Exception:
            return None
        return "" if key is None else keys.digest(key)

    def _check_nothing_is_uncovered(self, after: Self) -> None:
        """
        Refuse an edit after which a secret would be shown.

        A value may be masked only because it repeats a secret argument that the edit replaces.
        """
        for name, value in after.values.items():
            if value is ABSENT or name in after.arguments.secret or after.redactor.hides(name):
                continue
            was_masked = self.values[name] is ABSENT or not self._shows_secret(self, name)
            if was_masked and self._shows_secret(after, name):
                problem = _("This would show a secret that is masked now. Replace it here too.")
                raise BadEdit(problem, name)

    def _shows_secret(self, draft: Self, name: str) -> bool:
        return self.redactor.is_echoed_in(draft.shown(name))

    def _describe(self, error: Exception) -> str:
        expected = isinstance(error, TypeError | ValueError | ValidationError)
        text = words_of(error) if expected else f"{type(error).__name__}: {error}"
        return one_line(self.redactor.text(text, 1000), 1000)
