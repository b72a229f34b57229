"""
Finds the dead letters that have a value among their arguments.

The database only names candidates. Each is then compared as its page shows it, because a payload
holds addresses in clear, and secrets too if they were stored before they were known as such.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from django.db.models import Q, QuerySet

from ...models import DeadLetter, Job
from ...payloads.redaction import MASK
from ...services import redacted
from ...store import words
from ...store.sets import ids_of, one_of

# Reading a job's arguments takes Python's time, so only this many of the newest are compared.
MOST_COMPARED = 200
_BATCH = 1000


class ArgumentSearch:
    """A search for a whole value, or for a number with words of its name, as in "order 8821"."""

    def __init__(self, query: str, typed: Sequence[str]) -> None:
        numbered = [word for word in typed if re.search(r"[0-9]", word)]
        self._query = query if len(typed) > 1 else typed[0]
        self._part = numbered[0] if len(numbered) == 1 else self._query
        self._names = [word.casefold() for word in typed if word != self._part]

    def among(self, letters: QuerySet[DeadLetter]) -> tuple[list[int], bool]:
        """Return the ids of the dead letters that match, and whether some were not compared."""
        ids = list(islice(self._candidates(letters), MOST_COMPARED + 1))
        jobs = Job.objects.filter(one_of("pk", ids[:MOST_COMPARED]))
        read = jobs.only("task", *redacted.ARGUMENT_FIELDS).iterator(20)
        found, is_shown = [], False
        for job in read:
            leaves = list(_leaves(redacted.arguments_of(job, redacted.SHOWN)))
            is_shown = is_shown or any(self._is_in(text) for _name, text in leaves)
            if any(self._matches(name, text) for name, text in leaves):
                found.append(job.pk)
        # Nothing is said unless a page shows the value, as the candidates may depend on a secret.
        is_cut = bool(found or is_shown) and len(ids) > MOST_COMPARED
        return ids_of(DeadLetter.objects.filter(job_id__in=found)), is_cut

    def _candidates(self, letters: QuerySet[DeadLetter]) -> Iterator[int]:
        """Yield the ids of the jobs whose payload may match, newest first."""
        if MASK.strip("[]") in self._query:
            return
        # Text is stored as JSON, and an address is searched for in its masked form.
        stored = json.dumps(self._part)[1:-1]
        pieces = stored.split("***")
        jobs = Job.objects.filter(
            Q(state=Job.State.DEAD) | Q(replays__gt=0),
            # What a mask leaves of a word is no whole word.
            words.may_be_in_payload(re.sub(r"\w*\*\*\*", " ", stored)),
            *(Q(payload__contains=piece) for piece in reversed(pieces)),
        )
        with words.through_indexes():
            ids = sorted(ids_of(jobs, "id"), reverse=True)
        for start in range(0, len(ids), _BATCH):
            own = ids_of(letters.filter(one_of("job_id", ids[start : start + _BATCH])), "job_id")
            batch = Job.objects.filter(one_of("pk", own), self._stands_alone(pieces))
            yield from sorted(ids_of(batch, "id"), reverse=True)

    def _stands_alone(self, pieces: list[str]) -> Q:
        """Return the condition that a payload has a whole number, or a whole value."""
        if self._part.isdecimal():
            return Q(payload__regex=f"[^0-9]{self._part}[^0-9]")
        if self._part != self._query:
            return Q()
        # No colon follows, so that an argument's name is not taken for a value.
        pattern = '[^"]*'.join(map(re.escape, pieces))
        return Q(payload__regex=f'[":,[]{pattern}("[^:]|[],}}])')

    def _is_in(self, text: str) -> bool:
        return bool(re.search(rf"(?<![^\W_]){re.escape(self._part)}(?![^\W_])", text))

    def _matches(self, name: str, text: str) -> bool:
        is_named = all(word in f"{name} {text}".casefold() for word in self._names)
        return text == self._query or (is_named and self._is_in(text))


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text and number in a JSON value, with the names that lead to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name} {key}")
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, name)
    elif type(value) in (str, int, float):
        yield name, str(value)
