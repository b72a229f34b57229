"""
Finds jobs, dead letters and effects by id, key, reason, tag or task.

Only text that is redacted is compared, so no answer depends on a secret.
The query is redacted too, which is how an address finds its masked form.
"""

import re
from datetime import UTC, datetime
from functools import cached_property, reduce
from operator import and_, or_
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from ...core.text import one_line
from ...models import DeadLetter, Effect, EffectTag, FailureGroup, Job, Tag
from ...payloads.redaction import Redactor
from ...policy.names import declared_tasks
from ...store import counters, db
from ...store.sets import can_be_id, ids_of, looked_up, one_of
from . import arguments
from .arguments import ArgumentSearch

# More jobs or effects than this are not worth counting and sorting: the query needs another word.
MANY = 1000
# The same limit for the list of jobs.
LISTED = 10_000
_TEXT_COLUMNS = ("reason", "idempotency_key")
# People type "order 4?" and "order-4" for the key "order:4".
_PUNCTUATION = "?!.,;'\"()"
_NUMBERED = re.compile(r"([^\W\d]+)[-/=]([0-9]+)")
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
        words = _words_of(self.query) or [self.query]
        # Numbers go first, because they rule out the most rows and need no case folding.
        self._words = sorted(dict.fromkeys(words), key=str.isdecimal, reverse=True)
        # The ways in which a key or a tag that is exactly the query may be written.
        joined = {self.query, *(between.join(words) for between in ":-_/ ")}
        self.spellings = sorted(
            {case(text) for text in joined for case in (str, str.lower, str.upper)}
        )
        # A job is named by "job:12", a dead letter by "letter:12", and either by a bare number.
        self.ids: dict[str, int] = {}
        if match := _BY_ID.fullmatch(self.query.lower().rstrip(_PUNCTUATION)):
            self.ids = dict.fromkeys([match[1]] if match[1] else ["job", "letter"], int(match[2]))
        self._arguments = ArgumentSearch(self.query, words)
        # Whether more dead letters may have it as an argument than could be compared.
        self.skipped_arguments = False
        # The jobs with a matching tag, and those with a payload that may match, once `jobs` has
        # found them all. Each saves `letters` a scan.
        self._tagged: list[int] | None = None
        self._candidates: list[int] | None = None

    def is_exact(self, text: str) -> bool:
        """Return whether a key or a tag is the query, but for its case and punctuation."""
        own, asked = (re.findall(r"[^\W_]+", each.casefold()) for each in (text, self.query))
        return bool(own) and own == asked

    def letters(self, rows: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
        # Read the ids once, because a page counts, groups and lists what was found.
        return rows.filter(one_of("pk", self.letter_ids(rows)))

    def letter_ids(self, rows: QuerySet[DeadLetter]) -> list[int]:
        if (tagged := self._tagged) is None:
            tags = Tag.objects.filter(self._has_words("name"))
            tagged = ids_of(tags.filter(looked_up("job_id", rows.values("job_id"))), "job_id")
        bridged = ids_of(Job.objects.filter(self._is_origin()), "id")
        named = self._has_id(pk="letter", job_id="job") | one_of("job_id", bridged) | self._is_task
        ids = ids_of(
            rows.filter(one_of("job_id", tagged) | named | self._has_words(*_TEXT_COLUMNS))
        )
        return ids + self._by_argument(rows.exclude(one_of("pk", ids)))

    def _by_argument(self, letters: QuerySet[DeadLetter]) -> list[int]:
        """Return the ids of the dead letters that have the query among their arguments."""
        if (candidates := self._candidates) is None:
            jobs = Job.objects.filter(looked_up("id", letters.values("job_id")))
            ids = ids_of(jobs.filter(self._arguments.candidates), "id")
        else:
            ids = ids_of(letters.filter(job_id__in=candidates), "job_id")
        found = self._arguments.among(ids)
        # Without a match nothing is said, because the number of candidates may depend on a secret.
        self.skipped_arguments = bool(found) and len(ids) > arguments.MOST_COMPARED
        return ids_of(DeadLetter.objects.filter(job_id__in=found))

    @db.for_large_joins()
    def jobs(self, rows: QuerySet[Job], most: int, with_arguments: bool = False) -> list[int]:
        """
        Return the ids of the matching jobs. The search stops once it has more than `most`.

        `with_arguments` has the same scan look for what `letters` will need.
        """
        has_tag = self._has_words("tags__name")
        if rows.query.has_filters() and not re.search(r"[0-9]", self.query):
            # This adds no match. The planner needs a case-sensitive test to estimate the rows.
            has_tag |= Q(*(("tags__name__contains", word) for word in self._words))
        tagged = _some_matching(rows, has_tag, most)
        if len(tagged) > most:
            return tagged
        self._tagged = tagged
        matches = self._has_id(pk="job") | self._has_words(*_TEXT_COLUMNS) | self._is_origin()
        matches |= self._is_task
        if with_arguments:
            few = some(Job.objects.filter(matches | self._arguments.candidates), most)
            if len(few) <= most:
                found = Job.objects.filter(one_of("pk", few))
                self._candidates = ids_of(found.filter(self._arguments.candidates), "id")
                return list({*tagged, *some(rows.filter(one_of("pk", few), matches), most)})
        return list({*tagged, *_some_matching(rows, matches, most)})

    def effects(self, rows: QuerySet[Effect], most: int) -> list[int]:
        """Return the ids of the matching effects. Like `jobs`, it stops after more than `most`."""
        # The job that an id names may have been pruned.
        named = self._has_id(job_id="job") | Q(key=self.query) | self._is_task
        tagged = Q(pk__in=EffectTag.objects.filter(self._has_words("name")).values("effect"))
        conditions = named | self._has_words("idempotency_key"), tagged
        return list({pk for each in conditions for pk in _some_matching(rows, each, most)})

    def exact_jobs(self, rows: QuerySet[Job]) -> list[int]:
        """Return the ids of the jobs whose id, key or tag is the query itself."""
        conditions = [self._has_id(pk="job")]
        if len(self._words) > 1:
            conditions += Q(idempotency_key__in=self.spellings), Q(tags__name__in=self.spellings)
        return _few_matching(rows, conditions)

    def exact_letters(self, rows: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
        exact = self._has_id(pk="letter", job_id="job")
        if len(self._words) > 1:
            exact |= Q(idempotency_key__in=self.spellings)
            exact |= one_of("job_id", ids_of(Tag.objects.filter(name__in=self.spellings), "job_id"))
        return rows.filter(exact) if exact else rows.none()

    def exact_effects(self, rows: QuerySet[Effect]) -> list[int]:
        conditions = [self._has_id(job_id="job")]
        if len(self._words) > 1:
            conditions += Q(idempotency_key__in=self.spellings), Q(tags__name__in=self.spellings)
        return _few_matching(rows, conditions)

    @cached_property
    def _is_task(self) -> Q:
        """The condition that a row's task has this name, with or without its module."""
        name = self._words[0]
        if len(self._words) > 1 or not all(map(str.isidentifier, name.split("."))):
            return Q()
        # The whole names are found first, because comparing the ends of a million would be slow.
        failed = FailureGroup.objects.filter(task__endswith=name).values_list("task", flat=True)
        counted = (label for series in counters.totals() for label in series)
        known = {*declared_tasks(), *failed.distinct(), *counted}
        names = [each for each in known if each.endswith(f".{name}")]
        return Q(task__in=[name, *names])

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


def _words_of(query: str) -> list[str]:
    words: list[str] = []
    for part in re.findall(r"[^\s:#]+", query):
        word = part.strip(_PUNCTUATION)
        numbered = _NUMBERED.fullmatch(word)
        words += numbered.groups() if numbered else filter(None, [word])
    return words


def some(rows: QuerySet[Any], most: int) -> list[int]:
    """Return the ids of the rows, but no more than `most` + 1 of them."""
    return list(rows.order_by().values_list("pk", flat=True)[: most + 1])


def _few_matching(rows: QuerySet[Any], conditions: list[Q]) -> list[int]:
    """Return the ids of the rows that any condition matches, unless that one matches too many."""
    found = (_some_matching(rows, condition, MANY) for condition in conditions if condition)
    return list({pk for ids in found if len(ids) <= MANY for pk in ids})


def _some_matching(rows: QuerySet[Any], condition: Q, most: int) -> list[int]:
    # A filtered table cannot be scanned in parallel, so a few matches are filtered afterwards.
    every = rows.model.objects
    if rows.query.has_filters() and len(few := some(every.filter(condition), most)) <= most:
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
