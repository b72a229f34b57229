"""
Finds jobs, dead letters and effects by id, key, reason, tag, task or argument.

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
from django.db.models import F, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Collate
from django.db.models.lookups import IContains, IsNull

from ...core.text import one_line
from ...models import DeadLetter, Effect, FailureGroup, Job, Tag
from ...payloads.redaction import Redactor
from ...policy import keys
from ...policy.names import declared_tasks
from ...store import counters, db, words
from ...store.sets import can_be_id, ids_of, one_of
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
        typed = _words_of(self.query) or [self.query]
        # Numbers go first, because they rule out the most rows and need no case folding.
        self._words = sorted(dict.fromkeys(typed), key=str.isdecimal, reverse=True)
        # The ways in which a key or a tag that is exactly the query may be written.
        joined = {
            self.query,
            self.query.strip(_PUNCTUATION),
            *(between.join(typed) for between in ":-_/ "),
        }
        self.spellings = sorted(
            {case(text) for text in joined for case in (str, str.lower, str.upper)}
        )
        # A job is named by "job:12", a dead letter by "letter:12", and either by a bare number.
        self.ids: dict[str, int] = {}
        if match := _BY_ID.fullmatch(self.query.lower().rstrip(_PUNCTUATION)):
            self.ids = dict.fromkeys([match[1]] if match[1] else ["job", "letter"], int(match[2]))
        self._arguments = ArgumentSearch(self.query, typed)
        # Whether more dead letters may have it as an argument than could be compared.
        self.skipped_arguments = False

    def is_exact(self, text: str) -> bool:
        """Return whether a key or a tag is the query, but for its case and punctuation."""
        own, asked = (re.findall(r"[^\W_]+", each.casefold()) for each in (text, self.query))
        return bool(own) and own == asked

    def letters(self, rows: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
        # Read the ids once, because a page counts, groups and lists what was found.
        return rows.filter(one_of("pk", self.letter_ids(rows)))

    def letter_ids(self, rows: QuerySet[DeadLetter], most: int | None = None) -> list[int]:
        """Return the ids of the matching dead letters: all, or more than `most` of the newest."""
        with words.through_indexes():
            jobs = ids_of(Job.objects.filter(self._is_origin()), "id")
            tagged = some(Tag.objects.filter(self._is_tag("name")), LISTED, "job_id")
        conditions = [self._has_id(pk="letter", job_id="job") | one_of("job_id", jobs + tagged)]
        if len(tagged) > LISTED:
            # A subquery with a limit is asked row by row, so only dead letters' tags are read.
            tags = Tag.objects.filter(self._has_words("name"), job=OuterRef("job_id"))
            conditions.append(Q(IsNull(Subquery(tags.values("pk")[:1]), False)))
        conditions.append(self._is_task | self._has_words(*_TEXT_COLUMNS, whole=False))
        ids: set[int] = set()
        for condition in conditions:
            found = rows.filter(condition)
            newest = found.order_by("-pk").values_list("pk", flat=True)
            ids.update(ids_of(found) if most is None else newest[: most + 1])
        if most is not None and len(ids) > most:
            return list(ids)
        more, is_cut = self._arguments.among(rows.exclude(one_of("pk", ids)))
        # "order 100" is answered by its key or tag, however many others have an amount of 100.
        self.skipped_arguments = is_cut and bool(more or not ids)
        return [*ids, *more]

    def jobs(self, rows: QuerySet[Job], most: int) -> list[int]:
        """Return the ids of the matching jobs. The search stops once it has more than `most`."""
        has_words = words.may_be_in_job(self.query) & self._has_words(*_TEXT_COLUMNS)
        named = self._has_id(pk="job") | self._is_origin()
        return self._gather(rows, most, named, has_words, self._is_tag("tags__name"))

    def effects(self, rows: QuerySet[Effect], most: int) -> list[int]:
        """Like `jobs`, return the ids of the effects that no matching job would lead to."""
        # An effect's states are listed because the index of provider keys leaves one of them out.
        states = Q(state="started") | Q(state="done") | Q(state="not_performed")
        # Other entries have an empty key.
        sent = Q(states, key__in=list(filter(None, self.spellings)))
        return self._gather(rows, most, sent, self._owns_effects(), self._is_tag("tags__name"))

    def _gather(self, rows: QuerySet[Any], most: int, *indexed: Q) -> list[int]:
        ids: list[int] = []
        with words.through_indexes():
            for condition in filter(None, indexed):
                if len(found := some(rows.filter(condition), most)) > most:
                    return found
                ids += found
        if self._is_task:
            ids += some(rows.filter(self._is_task), most)
        return list(set(ids))

    def exact_jobs(self, rows: QuerySet[Job]) -> list[int]:
        """Return the ids of the jobs whose id, key or tag is the query itself."""
        conditions = [self._has_id(pk="job")]
        if len(self._words) > 1:
            has_key = self._is_key("key_digest") & Q(key_digest__gt="")
            conditions += has_key, Q(tags__name__in=self.spellings)
        return _few_matching(rows, conditions)

    def exact_letters(self, rows: QuerySet[DeadLetter]) -> list[int]:
        jobs = self.exact_jobs(Job.objects.filter(dead_letter__isnull=False))
        return ids_of(rows.filter(self._has_id(pk="letter") | one_of("job_id", jobs)))

    def exact_effects(self, rows: QuerySet[Effect]) -> list[int]:
        conditions = [self._owns_effects()]
        if len(self._words) > 1:
            has_tag = Q(tags__name__in=self.spellings)
            conditions.append(has_tag & words.may_be_in_tag("tags__name", self.query))
        return _few_matching(rows, conditions)

    def _is_key(self, digest: str) -> Q:
        """Match the exact key by its digest's index. Its shown form has to match too."""
        digests = [keys.digest(spelling) for spelling in self.spellings]
        return Q((f"{digest}__in", digests), idempotency_key__in=self.spellings)

    def _owns_effects(self) -> Q:
        """Match the effects of the exact key, and of the job with this id even if it is pruned."""
        owns = self._is_key("owner")
        if (job := self.ids.get("job")) is None:
            return owns
        # This needs a scan, so a bare number does not ask for it.
        if "letter" not in self.ids and not Job.objects.filter(pk=job).exists():
            return owns | Q(job_id=job)
        return owns | Q(owner=f"job:{job}")

    def _is_tag(self, column: str) -> Q:
        return self._has_words(column) & words.may_be_in_tag(column, self.query)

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
        names = [each for each in known if f".{each}".endswith(f".{name}")]
        # Tasks have no index, so a word that names none must not be looked for.
        return Q(task__in=[name, *names]) if names or "." in name else Q()

    def _has_id(self, **kinds: str) -> Q:
        ids = ((column, self.ids[kind]) for column, kind in kinds.items() if kind in self.ids)
        return Q(*ids, _connector=Q.OR)

    def _is_origin(self) -> Q:
        """Match the id of the request that enqueued a job, or of its bridged message."""
        # A message's id may have a suffix that tells its uses apart.
        whole_id = Q(origin=self.query) | Q(origin__startswith=f"{self.query} ")
        # The range is for the index, which LIKE cannot use in most collations.
        message = Q(whole_id, origin__range=(self.query, f"{self.query} zzzz"))
        return message | Q(request_id__in=self.spellings)

    def _has_words(self, *columns: str, whole: bool = True) -> Q:
        """Match if one column has every word, so that "order 8821" finds "order:8821" too."""
        each = ([_has_word(column, word, whole) for word in self._words] for column in columns)
        return reduce(or_, (reduce(and_, conditions) for conditions in each))


def _words_of(query: str) -> list[str]:
    found: list[str] = []
    for part in re.findall(r"[^\s:#]+", query):
        word = part.strip(_PUNCTUATION)
        numbered = _NUMBERED.fullmatch(word)
        found += numbered.groups() if numbered else filter(None, [word])
    return found


def some(rows: QuerySet[Any], most: int, column: str = "pk") -> list[int]:
    """Return the ids of the rows, but no more than `most` + 1 of them."""
    return list(rows.order_by().values_list(column, flat=True)[: most + 1])


def _few_matching(rows: QuerySet[Any], conditions: list[Q]) -> list[int]:
    """Return the ids of the rows that any condition matches, unless that one matches too many."""
    with words.through_indexes():
        found = [some(rows.filter(condition), MANY) for condition in conditions if condition]
    return list({pk for ids in found if len(ids) <= MANY for pk in ids})


def _has_word(column: str, word: str, whole: bool) -> Q:
    """Match a word in any case. A number is always matched whole: order 8821 is not 88210."""
    # Folding case is slow, so text is first ruled out by the word's digits.
    digits = max(re.findall(r"\d+", word), key=len, default="")
    has = Q((f"{column}__contains", digits)) if digits else Q()
    if word != digits:
        # It is several times as fast without a locale.
        is_plain = word.isascii() and db.dialect() is db.POSTGRES
        has &= Q(IContains(Collate(column, "C") if is_plain else F(column), word))
    if not (whole or word.isdecimal()):
        return has
    pattern = f"{_edge(word[0], '^')}{re.escape(word)}{_edge(word[-1], '$')}"
    has &= Q((f"{column}__iregex", pattern))
    # The word that most rows share is the one before the colon, and needs no slow pattern.
    return has if digits else Q((f"{column}__startswith", f"{word}:")) | has


def _edge(character: str, end: str) -> str:
    """Return a pattern for what may stand beside this character of a whole word."""
    if not words.of(character):
        return ""
    return f"({end}|[^{'0-9' if character.isdecimal() else 'A-Za-z'}])"
