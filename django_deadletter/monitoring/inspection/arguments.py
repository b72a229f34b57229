"""
Finds the dead letters that have a value among their arguments.

The database only names candidates. Each is then compared as its page shows it, because a payload
holds addresses in clear, and secrets too if they were stored before they were known as such.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from django.db.models import Q, QuerySet

from ...models import Job
from ...payloads.redaction import MASK
from ...services import redacted
from ...store.sets import one_of

# Reading a job's arguments takes Python's time, so only this many of the newest are compared.
MOST_COMPARED = 200


class ArgumentSearch:
    """A search for a whole value, or for a number with words of its name, as in "order 8821"."""

    def __init__(self, query: str, words: Sequence[str]) -> None:
        numbered = [word for word in words if re.search(r"[0-9]", word)]
        self._query = query if len(words) > 1 else words[0]
        self._part = numbered[0] if len(numbered) == 1 else self._query
        self._names = [word.casefold() for word in words if word != self._part]

    @property
    def candidates(self) -> Q:
        """The condition that a job has had a dead letter, and that its payload may match."""
        if MASK.strip("[]") in self._query:
            return Q(pk__in=[])
        part = self._part
        # Text is stored as JSON, and an address is searched for in its masked form.
        pieces = json.dumps(part)[1:-1].split("***")
        holds = Q(*(("payload__contains", piece) for piece in reversed(pieces)))
        if part.isdecimal():
            holds &= Q(payload__regex=f"[^0-9]{part}[^0-9]")
        elif part == self._query:
            # No colon follows, so that an argument's name is not taken for a value.
            pattern = '[^"]*'.join(map(re.escape, pieces))
            holds &= Q(payload__regex=f'[":,[]{pattern}("[^:]|[],}}])')
        return (Q(state=Job.State.DEAD) | Q(replays__gt=0)) & holds

    def among(self, ids: Sequence[int]) -> list[int]:
        """Return those of the newest candidates that do match."""
        newest = sorted(ids)[-MOST_COMPARED:]
        jobs: QuerySet[Job] = (
            Job.objects.filter(one_of("pk", newest)) if ids else Job.objects.none()
        )
        read = jobs.only("task", *redacted.ARGUMENT_FIELDS).iterator(20)
        return [job.pk for job in read if self._matches(job)]

    def _matches(self, job: Job) -> bool:
        for name, text in _leaves(redacted.arguments_of(job, redacted.SHOWN)):
            is_in = re.search(rf"(?<![^\W_]){re.escape(self._part)}(?![^\W_])", text)
            is_named = all(word in f"{name} {text}".casefold() for word in self._names)
            if text == self._query or (is_in and is_named):
                return True
        return False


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
