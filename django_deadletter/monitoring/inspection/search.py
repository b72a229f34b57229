"""
Finds jobs, dead letters and effects by id, key, reason or tag.

Only columns that were redacted before they were stored are searched, so no answer depends on a
secret. The query is redacted too, which is how an address finds its masked form.
"""

import re
from datetime import UTC, datetime
from functools import reduce
from operator import and_, or_
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from ...core.text import one_line
from ...models import DeadLetter, Effect, Job, Tag
from ...payloads.redaction import Redactor
from ...store import db
from ...store.sets import can_be_id, ids_of, looked_up, one_of

_MOST_WORDS = 10
# More jobs or effects than this are not worth counting and sorting: the query needs another word.
MANY = 1000
# The same limit for the list of jobs.
LISTED = 10_000
_TEXT_COLUMNS = ("reason", "idempotency_key")
_BY_ID = re.compile(r"(?:(job|letter)[: ]*)?#?([0-9]{1,18})")


def clean(query: str) -> str:
    """Return a query in the redacted form in which keys, reasons and tags are stored."""
    return one_line(Redactor().text(query.strip(), 2000))


def read_time(text: str) -> datetime:
    """Parse a time. It is in the current time zone, unless it names another."""
    try:
        moment: datetime = forms.DateTimeField().clean(text)
        moment.astimezone(UTC)  # The years 1 and 9999 can overflow.
    except (ValidationError, OverflowError, ValueError):
        raise ValueError(f"expected a time such as 2030-01-31 14:00, got {text!r}") from None
    return moment


def read_id(text: str) -> int:
    if not can_be_id(number := int(text)):
        raise ValueError(f"expected an id, got {text!r}")
    return number


class Search:
    def __init__(self, query: str) -> None:
        self.query = clean(query)
        words = re.findall(r"[^\s:#]+", self.query)[:_MOST_WORDS] or [self.query]
        # Numbers go first, because they rule out the most rows and need no case folding.
        self._words = sorted(words, key=str.isdecimal, reverse=True)
        # A job is named by "job:12", a dead letter by "letter:12", and either by a bare number.
        self.ids: dict[str, int] = {}
        if match := _BY_ID.fullmatch(self.query.lower()):
            self.ids = dict.fromkeys([match[1]] if match[1] else ["job", "letter"], int(match[2]))
        # The jobs with a matching tag, once `jobs` has found them all. It saves `letters` a scan.
        self._tagged: list[int] | None = None

    def letters(self, rows: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
        # Read the ids once, because a page counts, groups and lists what was found.
        if (tagged := self._tagged) is None:
            tags = Tag.objects.filter(self._has_words("name"))
            tagged = ids_of(tags.filter(looked_up("job_id", rows.values("job_id"))), "job_id")
        bridged = ids_of(Job.objects.filter(self._is_origin()), "id")
        named = self._has_id(pk="letter", job_id="job") | one_of("job_id", bridged)
        return rows.filter(one_of("job_id", tagged) | named | self._has_words(*_TEXT_COLUMNS))

    @db.for_large_joins()
    def jobs(self, rows: QuerySet[Job], most: int) -> list[int]:
        """Return the ids of the matching jobs. The search stops once it has more than `most`."""
        has_tag = self._has_words("tags__name")
        if rows.query.has_filters() and not re.search(r"[0-9]", self.query):
            # This adds no match. The planner needs a case-sensitive test to estimate the rows.
            has_tag |= Q(*(("tags__name__contains", word) for word in self._words))
        tagged = _some_matching(rows, has_tag, most)
        if len(tagged) > most:
            return tagged
        self._tagged = tagged
        matches = self._has_id(pk="job") | self._has_words(*_TEXT_COLUMNS) | self._is_origin()
        own = _some_matching(rows, matches, most)
        return list({*tagged, *own})

    def effects(self, rows: QuerySet[Effect], job_ids: list[int]) -> QuerySet[Effect]:
        """Return the matching effects, and those of `job_ids`, the jobs that were found."""
        # The job that an id names may have been pruned.
        of_jobs = Q(job_id__in=job_ids) | self._has_id(job_id="job")
        return rows.filter(of_jobs | Q(key=self.query) | self._has_words("idempotency_key"))

    def _has_id(self, **kinds: str) -> Q:
        ids = ((column, self.ids[kind]) for column, kind in kinds.items() if kind in self.ids)
        return Q(*ids, _connector=Q.OR)

    def _is_origin(self) -> Q:
        """Match a bridged message's id, which may have a suffix that tells its uses apart."""
        whole_id = Q(origin=self.query) | Q(origin__startswith=f"{self.query} ")
        return Q(whole_id, origin__isnull=False)

    def _has_words(self, *columns: str) -> Q:
        """Match if one column has every word, so that "order 8821" finds "order:8821" too."""
        return reduce(or_, (reduce(and_, (_has_word(c, w) for w in self._words)) for c in columns))


def some(rows: QuerySet[Any], most: int) -> list[int]:
    """Return the ids of the rows, but no more than `most` + 1 of them."""
    return list(rows.order_by().values_list("pk", flat=True)[: most + 1])


def _some_matching(rows: QuerySet[Job], condition: Q, most: int) -> list[int]:
    # A filtered table cannot be scanned in parallel, so a few matches are filtered afterwards.
    if rows.query.has_filters() and len(few := some(Job.objects.filter(condition), most)) <= most:
        condition = one_of("pk", few)
    return some(rows.filter(condition), most)


def _has_word(column: str, word: str) -> Q:
    if not word.isdecimal():
        # Folding case is slow, so text is first ruled out by being empty or by the word's digits.
        digits = max(re.findall(r"[0-9]+", word), key=len, default="")
        cheap = (f"{column}__contains", digits) if digits else (f"{column}__gt", "")
        return Q(cheap, (f"{column}__icontains", word))
    # Order 8821 is not order 88210.
    return Q((f"{column}__contains", word), (f"{column}__regex", f"(^|[^0-9]){word}([^0-9]|$)"))
