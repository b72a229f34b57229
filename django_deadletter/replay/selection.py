"""What a preview offered, in a form that can travel through a browser and come back unaltered."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

from django.core import signing

# Each dead letter's id, and the revision that was shown.
Selection = Mapping[int, int]


def sign(selection: Selection, action: str) -> str:
    """One short string, however many are selected: gaps between ids compress to almost nothing."""
    ids = sorted(selection)
    gaps = [after - before for before, after in pairwise([0, *ids])]
    revisions = [selection[letter] for letter in ids]
    return _signer(action).sign_object([gaps, revisions], compress=True)


def unsign(signed: str, action: str) -> Selection:
    """Raises `BadSignature` if it was altered, or was made for another action."""
    gaps, revisions = _signer(action).unsign_object(signed)
    return dict(zip(accumulate(gaps), revisions, strict=True))


def _signer(action: str) -> signing.Signer:
    # It needs no expiry, because any change to a dead letter changes its revision.
    return signing.Signer(salt=f"django_deadletter.{action}")
