"""
Finding jobs, dead letters and effects by id, key, reason or tag.

Only columns that were redacted before they were stored are searched, so no answer depends on a
secret. The query is redacted too, which is how an address finds its masked form.
"""

import re
from functools import reduce
from operator import and_, or_
from typing import Any

from django.db.models import Q, QuerySet

from .models import DeadLetter, Effect, Job, Tag
from .redaction import Redactor
from .store.sets import id_set
from .text import one_line

LONGEST = 200
_MOST_WORDS = 10
_BY_ID = re.compile(r"(?:(job|letter)[: ]*)?#?([0-9]{1,18})")


def clean(query: str) -> str:
    """In the form in which keys, reasons and tags are stored."""
    return one_line(Redactor().text(query.strip(), 2000), LONGEST)


def ids_in(query: str) -> dict[str, int]:
    """A job is named by "job:12", a dead letter by "letter:12", and either by a bare number."""
    if not (match := _BY_ID.fullmatch(query.lower())):
        return {}
    return dict.fromkeys([match[1]] if match[1] else ["job", "letter"], int(match[2]))


def letters(rows: QuerySet[DeadLetter], query: str) -> QuerySet[DeadLetter]:
    ids = ids_in(query := clean(query))
    # Ids, because a page counts, groups and lists what was found, and should search only once.
    found = DeadLetter.objects.filter(
        Q(pk=ids.get("letter"))
        | Q(job_id=ids.get("job"))
        | _has_words(query, "reason", "job__idempotency_key")
    ).values_list("pk", flat=True)
    tagged = DeadLetter.objects.filter(job_id__in=_tagged(query)).values_list("pk", flat=True)
    return rows.filter(pk__in=id_set({*found, *tagged}))


def jobs(rows: QuerySet[Job], query: str) -> QuerySet[Job]:
    ids = ids_in(query := clean(query))
    own = Job.objects.filter(Q(pk=ids.get("job")) | _has_words(query, "reason", "idempotency_key"))
    # A union, because with OR the database would probe the tags once for every job.
    return rows.filter(pk__in=own.values("pk").union(_tagged(query), all=True))


def effects(rows: QuerySet[Effect], query: str) -> QuerySet[Effect]:
    ids = ids_in(query := clean(query))
    own = Q(job_id=ids.get("job")) | Q(key=query) | _has_words(query, "idempotency_key")
    tagged = Effect.objects.filter(job_id__in=_tagged(query)).values("pk")
    return rows.filter(pk__in=Effect.objects.filter(own).values("pk").union(tagged, all=True))


def _tagged(query: str) -> QuerySet[Tag, Any]:
    return Tag.objects.filter(_has_words(query, "name")).values("job_id")


def _has_words(query: str, *columns: str) -> Q:
    """One of the columns has every word, so that "order 8821" finds "order:8821"."""
    words = re.findall(r"[^\s:#]+", query)[:_MOST_WORDS] or [query]
    # Numbers first: they rule out the most rows, and need no folding of case.
    words.sort(key=str.isdecimal, reverse=True)
    return reduce(or_, (reduce(and_, (_has(c, word) for word in words)) for c in columns))


def _has(column: str, word: str) -> Q:
    if not word.isdecimal():
        return Q((f"{column}__icontains", word))
    # Order 8821 is not order 88210.
    return Q((f"{column}__contains", word), (f"{column}__regex", f"(^|[^0-9]){word}([^0-9]|$)"))
