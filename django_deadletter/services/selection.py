"""Sign what a preview offered, so that it can go through a browser and come back unaltered."""

from collections.abc import Mapping
from itertools import accumulate
from operator import sub
from typing import Any

import msgspec
from django.core import signing

# Each dead letter's id, and the revision that was shown.
Selection = Mapping[int, int]


class _Json:
    """A serializer for signing. Django's own is slow with 100,000 numbers."""

    def dumps(self, obj: Any) -> bytes:
        return msgspec.json.encode(obj)

    def loads(self, data: bytes) -> Any:
        return msgspec.json.decode(data)


def sign(selection: Selection, action: str) -> str:
    """
    Return a selection as one signed string.

    The string is short however many are selected, because gaps between ids compress well.
    """
    return _signer(action).sign_object(_as_gaps(selection), _Json, compress=True)


def unsign(signed: str, action: str) -> Selection:
    """Return the selection, or raise `BadSignature` if it was altered or is another action's."""
    gaps, revisions = _signer(action).unsign_object(signed, _Json)
    return dict(zip(accumulate(gaps), revisions, strict=True))


def pack(selection: Selection) -> str:
    """Return a selection as text to store. It is not signed, so it outlives a `SECRET_KEY`."""
    return msgspec.json.encode(_as_gaps(selection)).decode()


def unpack(packed: str, part: slice) -> Selection:
    """Return a part of a packed selection, in the order of its ids."""
    gaps, revisions = msgspec.json.decode(packed)
    return dict(zip(list(accumulate(gaps))[part], revisions[part], strict=True))


def _as_gaps(selection: Selection) -> list[list[int]]:
    ids = sorted(selection)
    return [list(map(sub, ids, [0, *ids])), [selection[letter] for letter in ids]]


def _signer(action: str) -> signing.Signer:
    # A signature needs no expiry, because any change to a dead letter changes its revision.
    return signing.Signer(salt=f"django_deadletter.{action}")
