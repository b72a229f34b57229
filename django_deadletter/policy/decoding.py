"""Decoding a stream's message into its task's arguments, and storing one that cannot be decoded."""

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
# A message is kept up to this many times MAX_PAYLOAD_BYTES, so it can run once that is raised.
_SIZE_FACTOR = 4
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
    """Turn an error in the block into `InvalidInput`, unless it is a skip or can be retried."""
    try:
        yield
    except Exception as error:
        known = classify(error, policy)
        if isinstance(known, Skip) or known.category in RETRYABLE:
            raise
        raise InvalidInput(f"{type(error).__name__}: {error}", reason="cannot_decode") from error


def keep(body: Body) -> tuple[str, str]:
    """
    Return the payload and the secrets that store an undecoded message.

    All of the message is encrypted, because nobody can tell which part is secret.
    """
    if isinstance(body, bytes):
        kept: Any = body.decode(errors="surrogateescape")
    else:
        named = {k.decode(errors="replace") if type(k) is bytes else k: v for k, v in body.items()}
        kept = likeness([named], {}, [_KEPT])[0].args[0]
    text = encoding.to_json({_KEPT: kept})
    shown: dict[str, Any] = {_SIZE: len(body if isinstance(body, bytes) else text)}
    if len(text) > _SIZE_FACTOR * config().MAX_PAYLOAD_BYTES:
        return Arguments([], shown).dump()[0], ""
    stored = {"args": [], "kwargs": {_KEPT: MASK, **shown}, "secret": {_KEPT: None}}
    return encoding.to_json(stored), encryption.encrypt(text)


def kept_in(stored: Arguments) -> Body:
    """Return the undecoded message that a job holds."""
    if (kept := stored.secret.get(_KEPT)) is None:
        raise InvalidInput(
            f"The message has {stored.kwargs.get(_SIZE, 0):,} bytes, and what takes more than "
            f"{_SIZE_FACTOR} times MAX_PAYLOAD_BYTES is not kept. Read it from its stream.",
            reason="message_not_kept",
        )
    return kept.encode(errors="surrogateescape") if isinstance(kept, str) else dict(kept)


def words_in(stored: Arguments) -> list[str]:
    """Return an undecoded message's words. All count as secrets, as an error may quote them."""
    if (kept := stored.secret.get(_KEPT)) is None:
        return []
    text = kept if isinstance(kept, str) else json.dumps(kept)
    return _WORD.findall(text[:_MOST_TEXT])
