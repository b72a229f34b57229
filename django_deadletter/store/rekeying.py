"""Encrypting stored secrets again, so that an old key can be retired."""

from collections import Counter

from .. import encryption
from ..errors import UnknownTask
from ..models import Effect, Job

_ENCRYPTED: list[tuple[type[Job | Effect], str]] = [
    (Job, "secrets"),
    (Job, "original_secrets"),
    (Job, "envelope"),
    (Job, "metadata"),
    (Job, "checkpoint"),
    (Job, "result"),
    (Effect, "result"),
]


def rekey() -> Counter[str]:
    """Counts the values "rekeyed", and those that were "unreadable" and so left as they are."""
    counts = Counter(rekeyed=0, unreadable=0)
    for model, column in _ENCRYPTED:
        rows = model.objects.filter(**{f"{column}__startswith": encryption.PREFIX})
        for pk in list(rows.values_list("pk", flat=True)):
            if (old := rows.filter(pk=pk).values_list(column, flat=True).first()) is None:
                continue
            try:
                new = encryption.encrypt(encryption.decrypt(old))
            except UnknownTask:
                counts["unreadable"] += 1
            else:
                # Only if it is unchanged, so that a secret erased meanwhile stays erased.
                counts["rekeyed"] += rows.filter(pk=pk, **{column: old}).update(**{column: new})
    return counts
