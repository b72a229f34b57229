"""What a preview offered, in a form that can travel through a browser and come back unaltered."""

from collections.abc import Mapping
from itertools import accumulate
from operator import sub
from typing import Any

import msgspec
from django.core import signing

# Each dead letter's id, and the revision that was shown.
Selection = Mapping[int, int]


class _Json:
    """Django's own is slow with 100,000 numbers."""

    def dumps(self, obj: Any) -> bytes:
        return msgspec.json.encode(obj)

    def loads(self, data: bytes) -> Any:
        return msgspec.json.decode(data)


def sign(selection: Selection, action: str) -> str:
    """One short string, however many are selected: gaps between ids compress to almost nothing."""
    ids = sorted(selection)
    gaps = list(map(sub, ids, [0, *ids]))
    revisions = [selection[letter] for letter in ids]
    return _signer(action).sign_object([gaps, revisions], _Json, compress=True)


def unsign(signed: str, action: str) -> Selection:
    """Raises `BadSignature` if it was altered, or was made for another action."""
    gaps, revisions = _signer(action).unsign_object(signed, _Json)
    return dict(zip(accumulate(gaps), revisions, strict=True))


def _signer(action: str) -> signing.Signer:
    # It needs no expiry, because any change to a dead letter changes its revision.
    return signing.Signer(salt=f"django_deadletter.{action}")
