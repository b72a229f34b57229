"""A job's arguments, and the two texts that store them: the payload, and its encrypted secrets."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from . import encryption, payloads
from .conf import config
from .errors import UnknownTask
from .redaction import MASK, Redactor


@dataclass
class Arguments:
    args: list[Any]
    kwargs: dict[str, Any]
    # The parameters that `args` were passed for, then "*rest" if some were left over. They are
    # stored, because the function may since have changed or gone.
    names: list[str] = field(default_factory=list)
    # Those that are stored encrypted. In the payload, MASK stands in for them.
    secret: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_call(cls, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> Self:
        """`names` are all the positional parameters, and end with the one for the rest."""
        call = cls(list(args), dict(kwargs), list(names[: len(args)]))
        if not payloads.PLAIN.issuperset(map(type, (*args, *kwargs.values()))):
            labels = call.names + call.names[-1:] * (len(args) - len(call.names))
            for index, name in enumerate(labels):
                call.args[index] = payloads.normalize(args[index], _label(name.lstrip("*")))
            for name, value in kwargs.items():
                call.kwargs[name] = payloads.normalize(value, _label(name))
        return call

    @classmethod
    def load(cls, payload: str, secrets: str = "") -> Self:
        """Raises `UnknownTask` if the secrets cannot be decrypted."""
        stored = cls(**payloads.from_json(payload))
        if not secrets:
            return stored
        # Its own copy, which stays the same whatever a handler or an upgrade does to theirs.
        stored.secret = payloads.load(secrets)
        return stored.with_values(deepcopy(stored.secret))

    @classmethod
    def load_what_can_be(cls, payload: str, secrets: str = "") -> Self:
        """For showing a job, which has to work however damaged it is."""
        try:
            try:
                return cls.load(payload, secrets)
            except UnknownTask:
                return cls.load(payload)
        except (TypeError, ValueError):
            return cls([], {})

    def dump(self, secret_args: Collection[str] = ()) -> tuple[str, str]:
        """The payload and the secrets. An argument that repeats a secret is a secret too."""
        hidden = {}
        if secret_args or self.secret:
            secret = {*secret_args, *self.secret}
            named = self.by_name()
            redactor = Redactor(map(named.get, secret))
            hidden = {k: v for k, v in named.items() if k in secret or redactor.is_echoed_in(v)}
        shown = self.with_values(dict.fromkeys(hidden, MASK)) if hidden else self
        stored: dict[str, Any] = {"args": shown.args, "kwargs": shown.kwargs}
        if self.names:
            stored["names"] = self.names
        if hidden:
            stored["secret"] = dict.fromkeys(hidden)
        try:
            payload, secrets = payloads.to_json(stored), payloads.to_json(hidden) if hidden else ""
        except ValueError:
            self._check_sizes()
            raise
        if len(payload) + len(secrets) > config().MAX_PAYLOAD_BYTES:
            self._check_sizes()
        return payload, secrets and encryption.encrypt(secrets)

    def by_name(self) -> dict[str, Any]:
        named = {
            name.lstrip("*"): self.args[index:] if name.startswith("*") else self.args[index]
            for index, name in enumerate(self.names)
        }
        return {**named, **self.kwargs}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values for some arguments, each passed as it was before."""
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
        return Redactor.for_arguments(named, {*secret_args, *self.secret})

    def protect(self, text: str) -> str:
        """Stored JSON, encrypted if it repeats one of the secrets."""
        if text and self.secret and Redactor(self.secret.values()).is_echoed_in(text):
            return encryption.encrypt(text)
        return text

    def _check_sizes(self) -> None:
        """Slow, and only for finding the argument to blame."""
        sizes = {name: len(payloads.dump(v, _label(name))) for name, v in self.by_name().items()}
        if sizes:
            payloads.check_size(sum(sizes.values()), _label(max(sizes, key=sizes.__getitem__)))


def _label(name: str) -> str:
    return f"Argument {name!r}"
