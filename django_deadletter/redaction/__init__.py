"""The one redactor: everything that a person sees of a job goes through it."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

MASK = "[redacted]"


def is_secret_name(name: str) -> bool:
    return bool(re.search(r"password|secret|token$|api_?key|authorization", name, re.I))


def _leaves(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, secret or is_secret_name(str(name)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, secret)
    elif secret and value:
        yield str(value)


class Redactor:
    def __init__(self, secrets: Iterable[Any] = ()) -> None:
        self._secrets = list(_leaves(list(secrets), True))
        self._names: Collection[str] = ()

    @classmethod
    def for_arguments(
        cls, arguments: Mapping[str, Any], secret_args: Collection[str] = ()
    ) -> "Redactor":
        redactor = cls([*map(arguments.get, secret_args), *_leaves(arguments, False)])
        redactor._names = secret_args
        return redactor

    def text(self, text: str, limit: int | None = None) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        if limit is not None and len(text) > limit:
            return f"{text[: limit // 2]} [cut] {text[len(text) - limit // 2 :]}"
        return text

    def value(self, value: Any, limit: int | None = None) -> Any:
        if isinstance(value, Mapping):
            return {
                name: MASK
                if name in self._names or is_secret_name(str(name))
                else self.value(item, limit)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.value(item, limit) for item in value]
        return self.text(value, limit) if isinstance(value, str) else value
