"""What one search finds for one person, grouped by idempotency key, with the best match first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Case, OuterRef, Q, Subquery, When, Window
from django.db.models.functions import RowNumber
from django.db.models.lookups import IsNull

from ...models import DeadLetter, Effect, EffectTag, Job, Tag
from ...services import redacted, roles
from ...services.visibility import visible
from ...store.sets import id_set, ids_of, one_of
from . import search

MOST_LETTERS = 1000
MOST_EFFECTS_OF_A_KEY = 200


@dataclass
class Finding:
    """What was found under one idempotency key, or of one job that has none."""

    # As `Effect.owner`.
    owner: str
    key: str = ""
    letter_ids: list[int] = field(default_factory=list)
    job_ids: list[int] = field(default_factory=list)
    newest_job: int = 0
    # Whether it has the id that was searched for, and whether one of its tags is the query.
    is_named: bool = False
    has_exact_tag: bool = False
    # `Findings.fill` reads the rest.
    letters: list[DeadLetter] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    # Each with whether its job is still kept.
    effects: list[tuple[Effect, bool]] = field(default_factory=list)
    has_more_effects: bool = False
    tags: list[str] = field(default_factory=list)


class Findings:
    def __init__(self, user: Any, query: str) -> None:
        self.search = search.Search(query)
        self.sees_jobs = roles.may(user, "view_job")
        self.is_narrowed = roles.whole_tasks(user, roles.VIEW) is not None
        self._jobs = visible(user, Job.objects.all())
        self._effects = visible(user, Effect.objects.all())
        # Whether so many jobs or effects match that only the exact matches are here.
        self.too_many = False
        self.job_ids = self._find_jobs() if self.sees_jobs else []
        effect_ids = self._find_effects() if self.sees_jobs else []
        letter_ids = self._find_letters()
        self.ranked = sorted(self._group(letter_ids, effect_ids), key=self._rank)

    def _find_jobs(self) -> list[int]:
        ids = self.search.jobs(self._jobs, search.MANY)
        self.too_many = len(ids) > search.MANY
        return self.search.exact_jobs(self._jobs) if self.too_many else ids

    def _find_effects(self) -> list[int]:
        if not self.too_many:
            ids = self.search.effects(self._effects, search.MANY)
            if len(ids) <= search.MANY:
                return ids
            self.too_many = True
        return self.search.exact_effects(self._effects)

    def _find_letters(self) -> list[int]:
        letters = DeadLetter.objects.all()
        if self.is_narrowed:
            # `visible` would read every dead letter's tags first. This asks only about the matches.
            job = self._jobs.filter(pk=OuterRef("job_id")).values("pk")[:1]
            letters = letters.filter(IsNull(Subquery(job), False))
        ids = self.search.letter_ids(letters, MOST_LETTERS)
        self.letter_count = len(ids)
        if len(ids) <= MOST_LETTERS:
            return ids
        exact = self.search.exact_letters(letters)
        return [*sorted(ids)[-MOST_LETTERS:], *sorted(exact)[-MOST_LETTERS:]]

    def _group(self, letter_ids: list[int], effect_ids: list[int]) -> Iterable[Finding]:
        letters = _rows(DeadLetter, letter_ids, "key_digest", "job_id", "idempotency_key", "pk")
        jobs = _rows(Job, self.job_ids, "key_digest", "pk", "idempotency_key")
        effects = _rows(Effect, effect_ids, "owner", "job_id", "idempotency_key", "pk")
        of_jobs = one_of("job_id", {row[1] for row in letters + jobs})
        tagged = set(ids_of(Tag.objects.filter(of_jobs, name__in=self.search.spellings), "job_id"))
        left = EffectTag.objects.filter(
            effect__in=id_set(effect_ids), name__in=self.search.spellings
        )
        tagged_effects = set(ids_of(left, "effect_id"))
        found: dict[str, Finding] = {}

        def add(owner: str, job_id: int, key: str) -> Finding:
            finding = found.setdefault(owner, Finding(owner))
            finding.key = finding.key or key
            finding.newest_job = max(finding.newest_job, job_id)
            finding.is_named |= job_id == self.search.ids.get("job")
            finding.has_exact_tag |= job_id in tagged
            return finding

        for digest, job_id, key, pk in letters:
            finding = add(digest or f"job:{job_id}", job_id, key)
            finding.letter_ids.append(pk)
            finding.is_named |= pk == self.search.ids.get("letter")
        for digest, job_id, key in jobs:
            add(digest or f"job:{job_id}", job_id, key).job_ids.append(job_id)
        for owner, job_id, key, pk in effects:
            add(owner, job_id, key).has_exact_tag |= pk in tagged_effects
        return found.values()

    def _rank(self, finding: Finding) -> tuple[bool, bool, bool, int]:
        is_exact = self.search.is_exact(finding.key)
        return not finding.is_named, not is_exact, not finding.has_exact_tag, -finding.newest_job

    def fill(self, shown: Sequence[Finding]) -> None:
        """Read the rows of these findings. Each gets all its effects, and not only the matches."""
        letters = DeadLetter.objects.in_bulk([pk for each in shown for pk in each.letter_ids])
        jobs = Job.objects.defer(*redacted.LARGE_FIELDS).in_bulk(
            [pk for each in shown for pk in each.job_ids]
        )
        effects = self._effects_of([each.owner for each in shown]) if self.sees_jobs else []
        kept = set(ids_of(Job.objects.filter(one_of("pk", {x.job_id for x in effects}))))
        tagged = {*jobs, *kept, *(letter.job_id for letter in letters.values())}
        tags: dict[int, list[str]] = {}
        for job, name in Tag.objects.filter(one_of("job_id", tagged)).values_list("job", "name"):
            tags.setdefault(job, []).append(name)
        left = EffectTag.objects.filter(effect__in=id_set(effect.pk for effect in effects))
        for job, name in left.values_list("effect__job_id", "name"):
            tags.setdefault(job, []).append(name)
        for each in shown:
            each.letters = [letters[pk] for pk in each.letter_ids if pk in letters]
            each.jobs = [jobs[pk] for pk in each.job_ids if pk in jobs]
            own = [effect for effect in effects if effect.owner == each.owner]
            each.has_more_effects = len(own) > MOST_EFFECTS_OF_A_KEY
            own = sorted(own[:MOST_EFFECTS_OF_A_KEY], key=lambda effect: effect.pk)
            each.effects = [(effect, effect.job_id in kept) for effect in own]
            ids = {*each.job_ids, *(x.job_id for x in each.letters), *(x.job_id for x in own)}
            each.tags = sorted({name for pk in ids for name in tags.get(pk, ())} - {each.key})

    def _effects_of(self, owners: list[str]) -> list[Effect]:
        # In a long list, the one that was asked for and those in doubt must not be cut.
        matters = Q(key__in=self.search.spellings) | Q(state=Effect.State.STARTED)
        order: list[Any] = [Case(When(matters, then=0), default=1), "pk"]
        place = Window(RowNumber(), partition_by="owner", order_by=order)
        rows = self._effects.filter(owner__in=owners).defer("result").annotate(place=place)
        return list(rows.filter(place__lte=MOST_EFFECTS_OF_A_KEY + 1).order_by("place"))


def _rows(model: Any, ids: list[int], *columns: str) -> list[Any]:
    return list(model.objects.filter(one_of("pk", ids)).order_by("-pk").values_list(*columns))
