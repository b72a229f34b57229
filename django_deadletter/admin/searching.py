"""One search over jobs in every state, dead letters and the effects still kept."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import Case, QuerySet, When
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from .. import redacted
from ..finding import search
from ..models import DeadLetter, Effect, Job, Tag
from ..replay import roles
from ..store.sets import id_set
from .access import visible
from .base import ReadOnlyAdmin

_SHOWN = 25


def results(admin: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    if not admin.has_view_permission(request):
        raise PermissionDenied
    query = search.clean(request.GET.get("q", ""))
    context = {"query": query, "is_search": True, **(_find(request.user, query) if query else {})}
    return admin.page(request, "search.html", _("Search"), context)


def _find(user: Any, query: str) -> dict[str, Any]:
    found = search.Search(query)
    with_jobs = roles.may(user, "view_job")
    job_ids = found.few_jobs(visible(user, Job.objects.all())) if with_jobs else []
    every_effect = visible(user, Effect.objects.all())
    effect_ids = search.few(found.effects(every_effect, job_ids or [])) if with_jobs else []
    every_letter = found.letters(
        visible(user, DeadLetter.objects.all()), job_ids if with_jobs else None
    )
    letters = _newest(every_letter, found.ids.get("letter"))
    # Even among too many, the job whose id was asked for is shown.
    named = visible(user, Job.objects.defer(*redacted.LARGE_FIELDS)).filter(
        pk__in=id_set([found.ids.get("job", 0)] if job_ids is None else job_ids)
    )
    jobs = _newest(named, found.ids.get("job"))
    effects = _newest(Effect.objects.defer("result").filter(pk__in=id_set(effect_ids or [])), None)

    ids = {job.pk for job in jobs} | {row.job_id for row in letters + effects}
    keys = dict(visible(user, Job.objects.filter(pk__in=ids)).values_list("pk", "idempotency_key"))
    tags: dict[int, list[str]] = {}
    for job, name in Tag.objects.filter(job__in=ids).order_by("name").values_list("job", "name"):
        tags.setdefault(job, []).append(name)
    return {
        "letters": [(x, keys.get(x.job_id), tags.get(x.job_id)) for x in letters],
        "jobs": [(job, job.idempotency_key, tags.get(job.pk)) for job in jobs],
        "effects": [(x, redacted.effect_name(x.name), x.job_id in keys) for x in effects],
        "totals": {
            "letters": every_letter.count(),
            "jobs": job_ids and len(job_ids),
            "effects": effect_ids and len(effect_ids),
        },
        "too_many": search.MANY if None in (job_ids, effect_ids) else 0,
    }


def _newest(rows: QuerySet[Any], named: int | None) -> list[Any]:
    """The one whose id was asked for comes first, however old it is."""
    first = Case(When(pk=named or 0, then=0), default=1)
    return list(rows.order_by(first, "-pk")[:_SHOWN])
