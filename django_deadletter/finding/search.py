"""
Finding jobs, dead letters and effects by id, key, reason or tag.

Only columns that were redacted before they were stored are searched, so no answer depends on a
secret. The query is redacted too, which is how an address finds its masked form.
"""

import re
from datetime import UTC, datetime
from functools import cached_property, reduce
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
# More ids than this cost more to carry than to find again.
_MOST_IDS = 5000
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

    def letters(self, rows: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
        own = Q(pk=self.ids.get("letter")) | self._has_words("reason")
        return rows.filter(pk__in=self._once(self._or_by_job(DeadLetter, own)))

    def jobs(self, rows: QuerySet[Job]) -> QuerySet[Job]:
        return rows.filter(pk__in=self._job_ids)

    def effects(self, rows: QuerySet[Effect]) -> QuerySet[Effect]:
        own = Q(key=self.query) | self._has_words("idempotency_key")
        if "job" in self.ids:  # It may have been pruned.
            own |= Q(job_id=self.ids["job"])
        return rows.filter(pk__in=self._or_by_job(Effect, own))

    @cached_property
    def _job_ids(self) -> Any:
        own = Q(pk=self.ids.get("job")) | self._has_words("reason", "idempotency_key")
        tagged = Tag.objects.filter(self._has_words("name")).values_list("job_id")
        # Unions, because with OR the database would probe one table for each row of the other.
        return self._once(Job.objects.filter(own).values_list("pk").union(tagged, all=True))

    def _or_by_job(self, model: type[DeadLetter | Effect], own: Q) -> QuerySet[Any]:
        by_job = model.objects.filter(job_id__in=self._job_ids).values_list("pk")
        return model.objects.filter(own).values_list("pk").union(by_job, all=True)

    def _once(self, ids: QuerySet[Any]) -> Any:
        """A page counts, groups and lists what was found, and should read the tables only once."""
        found = [pk for (pk,) in ids[: _MOST_IDS + 1]]
        return id_set(found) if len(found) <= _MOST_IDS else ids

    def _has_words(self, *columns: str) -> Q:
        """One of the columns has every word, so that "order 8821" finds "order:8821"."""
        words = re.findall(r"[^\s:#]+", self.query)[:_MOST_WORDS] or [self.query]
        # Numbers first: they rule out the most rows, and need no folding of case.
        words.sort(key=str.isdecimal, reverse=True)
        return reduce(or_, (reduce(and_, (_has(c, word) for word in words)) for c in columns))


def _has(column: str, word: str) -> Q:
    if not word.isdecimal():
        return Q((f"{column}__gt", ""), (f"{column}__icontains", word))
    # Order 8821 is not order 88210.
    return Q((f"{column}__contains", word), (f"{column}__regex", f"(^|[^0-9]){word}([^0-9]|$)"))
