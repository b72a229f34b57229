"""From a stream's message to its task's arguments, and how one that gave none is kept."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..core.conf import config
from ..errors import RETRYABLE, InvalidInput, Skip
from ..payloads import encoding, encryption
from ..payloads.arguments import Arguments
from ..payloads.envelopes import likeness
from ..payloads.redaction import MASK
from .classification import classify
from .options import Policy

Body = bytes | Mapping[Any, Any]

# The `version` of a job that holds a message in place of arguments. A task's starts at 1.
UNDECODED = 0
# No parameter can have these names.
_KEPT, _SIZE = "(message)", "(size)"
# Times MAX_PAYLOAD_BYTES. A message that is somewhat too large can run once that is raised.
_ROOM = 4
# A word that is not the name of a field.
_WORD = re.compile(r"""(?<![\w.@+-])[\w.@+-]{3,}+(?!["']?[:=])""")
_MOST_TEXT = 100_000


def decode(policy: Policy, body: Body) -> Mapping[str, Any]:
    named = policy.decode(body) if isinstance(body, bytes) else body
    if not isinstance(named, Mapping):
        raise TypeError(f"expected a dictionary of keyword arguments, got {type(named)}")
    return named


@contextmanager
def refusals(policy: Policy) -> Iterator[None]:
    """Whatever goes wrong here is the message's fault, unless it passes by itself."""
    try:
        yield
    except Exception as error:
        known = classify(error, policy)
        if isinstance(known, Skip) or known.category in RETRYABLE:
            raise
        raise InvalidInput(f"{type(error).__name__}: {error}", reason="cannot_decode") from error


def keep(body: Body) -> tuple[str, str]:
    """A payload and secrets. Nobody can tell which part is secret, so all of it is."""
    if isinstance(body, bytes):
        kept: Any = body.decode(errors="surrogateescape")
    else:
        named = {k.decode(errors="replace") if type(k) is bytes else k: v for k, v in body.items()}
        kept = likeness([named], {}, [_KEPT])[0].args[0]
    text = encoding.to_json({_KEPT: kept})
    shown: dict[str, Any] = {_SIZE: len(body if isinstance(body, bytes) else text)}
    if len(text) > _ROOM * config().MAX_PAYLOAD_BYTES:
        return Arguments([], shown).dump()[0], ""
    stored = {"args": [], "kwargs": {_KEPT: MASK, **shown}, "secret": {_KEPT: None}}
    return encoding.to_json(stored), encryption.encrypt(text)


def kept_in(stored: Arguments) -> Body:
    if (kept := stored.secret.get(_KEPT)) is None:
        raise InvalidInput(
            f"The message has {stored.kwargs.get(_SIZE, 0):,} bytes, and what takes more than "
            f"{_ROOM} times MAX_PAYLOAD_BYTES is not kept. Read it from its stream.",
            reason="message_not_kept",
        )
    return kept.encode(errors="surrogateescape") if isinstance(kept, str) else dict(kept)


def words_in(stored: Arguments) -> list[str]:
    """Of a kept message. Each counts as a secret, because a decoder's error may quote it."""
    if (kept := stored.secret.get(_KEPT)) is None:
        return []
    text = kept if isinstance(kept, str) else json.dumps(kept)
    return _WORD.findall(text[:_MOST_TEXT])
