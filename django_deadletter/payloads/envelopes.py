"""A brokered job's original message, and a copy of its arguments in JSON."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import msgspec
from django.core.serializers.json import DjangoJSONEncoder
from django.db.models import Model, QuerySet

from ..core.conf import config
from . import encoding, encryption
from .arguments import Arguments


class Envelope(msgspec.Struct):
    """The message that is stored, encrypted, with a brokered job so that it can be sent again."""

    message: dict[str, Any]
    # How often the broker has delivered the message, as in the bridges' `Message`.
    deliveries: int
    # The parameters that its positional arguments were passed for.
    names: list[str]
    # The arguments of which the payload has no exact copy. They cannot be edited.
    opaque: list[str]

    def dump(self) -> str:
        return encryption.encrypt(encoding.to_json(msgspec.structs.asdict(self)))

    @classmethod
    def load(cls, text: str) -> Self:
        """Read a stored envelope. Raises `UnknownTask` if it cannot be decrypted."""
        return cls(**json.loads(encryption.decrypt(text)))


def likeness(
    args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
) -> tuple[Arguments, list[str]]:
    """Return the nearest JSON copy of any arguments, and the names of those that are not exact."""
    names, opaque, depth = list(names[: len(args)]), set(), config().MAX_PAYLOAD_DEPTH

    def copy(value: Any, name: str, within: tuple[int, ...] = ()) -> Any:
        if type(value) in encoding.PLAIN:
            return value
        is_cut = len(within) == depth or id(value) in within
        if is_cut or type(value) not in (list, dict):
            opaque.add(name)
        if is_cut:
            return "..."
        within = (*within, id(value))
        if isinstance(value, Mapping):
            if any(type(key) is not str for key in value):
                opaque.add(name)
            return {str(key): copy(item, name, within) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [copy(item, name, within) for item in value]
        return _as_text(value)

    positional = [copy(v, names[min(n, len(names) - 1)].lstrip("*")) for n, v in enumerate(args)]
    return Arguments(positional, {k: copy(v, k) for k, v in kwargs.items()}, names), sorted(opaque)


def _as_text(value: Any) -> Any:
    with suppress(Exception):
        if isinstance(value, Model):  # Its own `repr` may read the database.
            return f"<{value._meta.label} {value.pk}>"
        if isinstance(value, QuerySet):
            return f"<QuerySet of {value.model._meta.label}>"
        with suppress(TypeError, ValueError):
            return encoding.normalize(value, "")
        with suppress(TypeError):
            return DjangoJSONEncoder().default(value)
        return repr(value)
    return f"<{type(value).__qualname__}>"
