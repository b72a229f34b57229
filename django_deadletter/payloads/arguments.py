"""A job's arguments, and the two texts that store them: the payload, and its encrypted secrets."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..core.conf import config
from ..errors import UnknownTask
from . import encoding, encryption
from .redaction import MASK, Redactor, storage

# Where `Arguments.inherited` is kept among the encrypted values. No parameter can have this name.
_INHERITED = "(inherited)"


@dataclass
class Arguments:
    """A job's arguments as JSON values, and which of them are secret."""

    args: list[Any]
    kwargs: dict[str, Any]
    # The parameters that `args` were passed for, then "*rest" if some were left over. They are
    # stored, because the function may since have changed or gone.
    names: list[str] = field(default_factory=list)
    # The declared secrets, and the arguments that repeat one of this job or of the job that
    # enqueued it. They are stored encrypted, and MASK stands in for each in the payload.
    secret: dict[str, Any] = field(default_factory=dict)
    # The texts under secret-looking names, which `load` finds. An argument that holds one is
    # stored encrypted too, and the payload has a copy in which only those parts are masked.
    recognised: Collection[str] = field(default=(), compare=False)
    # The texts that repeat a recognised secret of the job that enqueued this one.
    inherited: Collection[str] = field(default=(), compare=False)
    # This is False if the encrypted values were not loaded, so that masks stand in for them.
    is_complete: bool = field(default=True, compare=False)

    @classmethod
    def of_call(cls, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> Self:
        """Return a call's arguments as JSON. `names` is the task's `positional_names`."""
        call = cls(list(args), dict(kwargs), list(names[: len(args)]))
        if not encoding.PLAIN.issuperset(map(type, (*args, *kwargs.values()))):
            labels = call.names + call.names[-1:] * (len(args) - len(call.names))
            for index, name in enumerate(labels):
                call.args[index] = encoding.normalize(args[index], label(name.lstrip("*")))
            for name, value in kwargs.items():
                call.kwargs[name] = encoding.normalize(value, label(name))
        return call

    @classmethod
    def load(cls, payload: str, secrets: str = "") -> Self:
        """Read stored arguments. Raises `UnknownTask` if the secrets cannot be decrypted."""
        stored = cls(**encoding.from_json(payload))
        if not (secrets or stored.secret):
            return stored
        # The payload lists each encrypted argument, with `true` if it was only recognised.
        recognised = {name for name, is_recognised in stored.secret.items() if is_recognised}
        if not secrets:
            declared = {name: None for name in stored.secret if name not in recognised}
            return replace(stored, secret=declared, is_complete=False)
        exact = encoding.load(secrets)
        stored.inherited = exact.pop(_INHERITED, ())
        # Copy the values, because a handler or an upgrade may change its arguments in place.
        stored.secret = deepcopy({k: v for k, v in exact.items() if k not in recognised})
        stored.recognised = storage.named_secrets(exact)
        return stored.with_values(exact)

    @classmethod
    def load_what_can_be(cls, payload: str, secrets: str = "") -> Self:
        """Read as much of the arguments as possible, so that a damaged job can still be shown."""
        try:
            try:
                return cls.load(payload, secrets)
            except UnknownTask:
                return cls.load(payload)
        except (TypeError, ValueError):
            return cls([], {})

    def inheriting(self, declared: Redactor, recognised: Redactor) -> Self:
        """Return a copy that keeps secret what it repeats of the enqueueing job's secrets."""
        named = self.by_name()
        secret = {name: value for name, value in named.items() if declared.is_echoed_in(value)}
        return replace(self, secret=secret, inherited=recognised.echoes_in(list(named.values())))

    def dump(self, secret_args: Collection[str] = ()) -> tuple[str, str]:
        """Return the payload and the secrets. An argument that repeats a secret is a secret too."""
        shown, hidden, listed = self._split(secret_args)
        stored: dict[str, Any] = {"args": shown.args, "kwargs": shown.kwargs}
        if self.names:
            stored["names"] = self.names
        if listed:
            stored["secret"] = listed
        try:
            payload, secrets = encoding.to_json(stored), encoding.to_json(hidden) if hidden else ""
        except ValueError:
            self._check_sizes()
            raise
        if len(payload) + len(secrets) > config().MAX_PAYLOAD_BYTES:
            self._check_sizes()
        return payload, secrets and encryption.encrypt(secrets)

    def by_name(self) -> dict[str, Any]:
        if not self.names:
            return dict(self.kwargs)
        named = {
            name.lstrip("*"): self.args[index:] if name.startswith("*") else self.args[index]
            for index, name in enumerate(self.names)
        }
        return {**named, **self.kwargs}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with other values for some arguments, each passed as it was before."""
        args, left = list(self.args), dict(values)
        for index, name in enumerate(self.names):
            if name.lstrip("*") in left and name not in self.kwargs:
                value = left.pop(name.lstrip("*"))
                if name.startswith("*"):
                    args[index:] = value if isinstance(value, list) else [value]
                else:
                    args[index] = value
        return replace(self, args=args, kwargs={**self.kwargs, **left})

    def redactor(self, secret_args: Collection[str] = ()) -> Redactor:
        named = {**self.secret, **self.by_name()}
        redactor = Redactor.for_arguments(named, {*secret_args, *self.secret})
        return Redactor.joined([redactor, Redactor(self.inherited)])

    def protect(self, text: str) -> str:
        """Return JSON text for storing: encrypted if it holds a secret, or repeats one of these."""
        if not text:
            return text
        value = encoding.from_json(text)
        masked = storage.masked(value, [*self.secret.values(), *self.recognised, *self.inherited])
        return text if masked is value else encryption.encrypt(text, encoding.to_json(masked))

    def _split(self, secret_args: Collection[str]) -> tuple[Self, dict[str, Any], dict[str, Any]]:
        """Return the masked arguments, the values to encrypt, and the payload's list of those."""
        if not (secret_args or self.secret or self.inherited) and storage.is_plain(
            (*self.names, *self.kwargs), (*self.args, *self.kwargs.values())
        ):
            return self, {}, {}
        named, declared = self.by_name(), {}
        if secret := {*secret_args, *self.secret}:
            is_echo = Redactor(map(named.get, secret_args)).is_echoed_in
            declared = {k: MASK for k, v in named.items() if k in secret or is_echo(v)}
        recognised = storage.masked_arguments(named, declared, self.inherited)
        if not (masked := declared | recognised):
            return self, {}, {}
        hidden = {name: named[name] for name in masked}
        if inherited := {*self.inherited} - storage.named_secrets(hidden):
            hidden[_INHERITED] = sorted(inherited)
        listed = dict.fromkeys(declared) | dict.fromkeys(recognised, True)
        return self.with_values(masked), hidden, listed

    def _check_sizes(self) -> None:
        """Raise an error that names the argument which cannot be stored. This check is slow."""
        sizes = {name: len(encoding.dump(v, label(name))) for name, v in self.by_name().items()}
        if sizes:
            encoding.check_size(sum(sizes.values()), label(max(sizes, key=sizes.__getitem__)))


def label(name: str) -> str:
    """Return how an error message refers to an argument."""
    return f"Argument {name!r}"


def without_secrets(text: str) -> str:
    """Return the readable part of a text from `Arguments.protect`, without using a key."""
    if not encryption.is_encrypted(text):
        return text
    # Release 0.1.0 stored no readable copy.
    return encryption.readable_copy(text) or encoding.to_json(MASK)
