"""
Finding jobs, dead letters and effects by id, key, reason or tag.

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

from ..models import DeadLetter, Effect, Job, Tag
from ..redaction import Redactor
from ..store.sets import id_set
from ..text import one_line

_MOST_WORDS = 10
# More jobs or effects than this are not worth counting and sorting: the query needs a word more.
MANY = 1000
_BY_ID = re.compile(r"(?:(job|letter)[: ]*)?#?([0-9]{1,18})")


def clean(query: str) -> str:
    """In the form in which keys, reasons and tags are stored."""
    return one_line(Redactor().text(query.strip(), 2000))


def read_time(text: str) -> datetime:
    """In the current time zone, unless it names another."""
    try:
        moment: datetime = forms.DateTimeField().clean(text)
        moment.astimezone(UTC)  # The years 1 and 9999 can overflow.
    except (ValidationError, OverflowError, ValueError):
        raise ValueError(f"expected a time such as 2030-01-31 14:00, got {text!r}") from None
    return moment


class Search:
    def __init__(self, query: str) -> None:
        self.query = clean(query)
        # A job is named by "job:12", a dead letter by "letter:12", and either by a bare number.
        self.ids: dict[str, int] = {}
        if match := _BY_ID.fullmatch(self.query.lower()):
            self.ids = dict.fromkeys([match[1]] if match[1] else ["job", "letter"], int(match[2]))

    def letters(
        self, rows: QuerySet[DeadLetter], job_ids: list[int] | None = None
    ) -> QuerySet[DeadLetter]:
        """`job_ids`, from `few_jobs`, spare it a second look through the jobs and their tags."""
        own = Q(pk=self.ids.get("letter")) | Q(job_id=self.ids.get("job"))
        own |= self._has_words("reason")
        # Ids, because a page counts, groups and lists what was found, and should join only once.
        joined = (self._has_words(c) for c in ("job__idempotency_key", "job__tags__name"))
        ways = joined if job_ids is None else [Q(job_id__in=id_set(job_ids))]
        found = {pk for way in ways for pk in _ids(rows.filter(way))}
        if len(found) <= MANY:
            return rows.filter(own | Q(pk__in=id_set(found)))
        return rows.filter(pk__in=id_set({*found, *_ids(rows.filter(own))}))

    def jobs(self, rows: QuerySet[Job]) -> QuerySet[Job]:
        own = self._of_job()
        tagged = Tag.objects.filter(self._has_words("name")).values_list("job_id", flat=True)
        if len(ids := list(tagged[: MANY + 1])) <= MANY:
            return rows.filter(own | Q(pk__in=ids))
        # After OR, a subquery that outgrows the database's memory is read again for every row.
        either = Job.objects.filter(own).values_list("pk").union(tagged, all=True)
        return rows.filter(pk__in=either)

    def few_jobs(self, rows: QuerySet[Job]) -> list[int] | None:
        """Like `few`. Two plain queries can each stop early, where a union could not."""
        if (tagged := few(rows.filter(self._has_words("tags__name")))) is None:
            return None
        return few(rows.filter(self._of_job() | Q(pk__in=tagged)))

    def effects(self, rows: QuerySet[Effect], job_ids: list[int]) -> QuerySet[Effect]:
        """`job_ids` are those of the jobs that were found."""
        # The job that an id names may have been pruned.
        of_jobs = Q(job_id__in=job_ids) | Q(job_id=self.ids.get("job"))
        return rows.filter(of_jobs | Q(key=self.query) | self._has_words("idempotency_key"))

    def _of_job(self) -> Q:
        return Q(pk=self.ids.get("job")) | self._has_words("reason", "idempotency_key")

    def _has_words(self, *columns: str) -> Q:
        """One of the columns has every word, so that "order 8821" finds "order:8821"."""
        words = re.findall(r"[^\s:#]+", self.query)[:_MOST_WORDS] or [self.query]
        # Numbers first: they rule out the most rows, and need no folding of case.
        words.sort(key=str.isdecimal, reverse=True)
        return reduce(or_, (reduce(and_, (_has(c, word) for word in words)) for c in columns))


def few(rows: QuerySet[Any]) -> list[int] | None:
    """Their ids, or None as soon as there turn out to be more than `MANY`."""
    ids = list(_ids(rows)[: MANY + 1])
    return ids if len(ids) <= MANY else None


def _ids(rows: QuerySet[Any]) -> QuerySet[Any, int]:
    return rows.order_by().values_list("pk", flat=True)


def _has(column: str, word: str) -> Q:
    if not word.isdecimal():
        # Folding case is slow, so text is first ruled out by being empty or by the word's digits.
        digits = max(re.findall(r"[0-9]+", word), key=len, default="")
        cheap = (f"{column}__contains", digits) if digits else (f"{column}__gt", "")
        return Q(cheap, (f"{column}__icontains", word))
    # Order 8821 is not order 88210.
    return Q((f"{column}__contains", word), (f"{column}__regex", f"(^|[^0-9]){word}([^0-9]|$)"))
