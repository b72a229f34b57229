"""A brokered job's own message, and its arguments as well as JSON can show them."""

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
    message: dict[str, Any]
    # As in `Message`.
    deliveries: int
    # The parameters that its positional arguments were passed for.
    names: list[str]
    # The arguments of which the payload has only a likeness. They cannot be edited.
    opaque: list[str]

    def dump(self) -> str:
        return encryption.encrypt(encoding.to_json(msgspec.structs.asdict(self)))

    @classmethod
    def load(cls, text: str) -> Self:
        """Raises `UnknownTask` if it cannot be decrypted."""
        return cls(**json.loads(encryption.decrypt(text)))


def likeness(
    args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
) -> tuple[Arguments, list[str]]:
    """A copy in JSON, and the names of the arguments that it does not have exactly."""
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
