"""One search over jobs in every state, dead letters and the effects still kept."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from ...models import DeadLetter, Effect, Job, Tag
from ...monitoring.inspection import search
from ...services import redacted, roles
from ...services.visibility import visible
from ...store import db
from ...store.sets import ids_of
from ..base import ReadOnlyAdmin

_SHOWN = 25


def search_page(admin: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    query = search.clean(request.GET.get("q", ""))
    context = {"query": query, "is_search": True, **(_find(request.user, query) if query else {})}
    return admin.page(request, "search.html", _("Search"), context)


@db.for_large_joins()
def _find(user: Any, query: str) -> dict[str, Any]:
    found, every_job = search.Search(query), visible(user, Job.objects.all())
    job_ids, effect_ids, too_many = [], [], False
    if with_jobs := roles.may(user, "view_job"):
        job_ids = found.jobs(every_job, search.MANY)
        if too_many := len(job_ids) > search.MANY:
            # Even then, the job whose id was asked for is shown.
            job_ids = [found.ids["job"]] if "job" in found.ids else []
    if with_jobs and not too_many:
        matching = found.effects(visible(user, Effect.objects.all()), job_ids)
        if too_many := len(effect_ids := search.some(matching, search.MANY)) > search.MANY:
            effect_ids = []
    letter_ids = ids_of(found.letters(visible(user, DeadLetter.objects.all())))
    letters = _newest(DeadLetter.objects.all(), letter_ids, found.ids.get("letter"))
    jobs = _newest(every_job.defer(*redacted.LARGE_FIELDS), job_ids, found.ids.get("job"))
    effects = _newest(Effect.objects.defer("result"), effect_ids, None)

    ids = {job.pk for job in jobs} | {row.job_id for row in letters + effects}
    kept = set(every_job.filter(pk__in=ids).values_list("pk", flat=True))
    tags: dict[int, list[str]] = {}
    for job, name in Tag.objects.filter(job__in=ids).order_by("name").values_list("job", "name"):
        tags.setdefault(job, []).append(name)
    return {
        "letters": [(x, x.idempotency_key, tags.get(x.job_id)) for x in letters],
        "jobs": [(job, job.idempotency_key, tags.get(job.pk)) for job in jobs],
        "effects": [(x, x.job_id in kept) for x in effects],
        "totals": {
            "letters": len(letter_ids),
            "jobs": 0 if too_many else len(job_ids),
            "effects": len(effect_ids),
        },
        "too_many": search.MANY if too_many else 0,
    }


def _newest(rows: QuerySet[Any], ids: list[int], named: int | None) -> list[Any]:
    """Return the newest rows of `ids`. The one whose id was searched for comes first."""
    shown = [named] if named in ids else []
    shown += [pk for pk in sorted(ids, reverse=True)[:_SHOWN] if pk != named]
    by_id = rows.in_bulk(shown[:_SHOWN])
    return [by_id[pk] for pk in shown if pk in by_id]
