"""What the project's ACCESS hook leaves to a viewer. Pages, commands and Python all ask here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull

from ..models import AuditEvent, AuditSubject, BulkDecision, Job, Replay, ReplayItem
from ..models.base import M
from ..store import db, tags
from . import roles
from .verdicts import Verdict


def visible(user: Any, rows: QuerySet[M]) -> QuerySet[M]:
    """Return the rows that a user may see. A command that names no user passes None, for all."""
    if user is None:
        return rows
    if rows.model is Replay:
        return _wholly(user, rows, ReplayItem.objects.all(), "replay", "letter__job_id")
    if rows.model is AuditEvent:
        return _wholly(user, rows, AuditSubject.objects.all(), "event", "job_id")
    return roles.within(user, roles.VIEW, rows, "pk" if rows.model is Job else "job_id")


def reading_all_jobs(user: Any) -> AbstractContextManager[None]:
    """Tune the database for queries that may go through all the jobs that a user sees."""
    # A viewer with tags alone has no OR, and a join in bulk would read everyone's jobs.
    has_tasks = user is not None and roles.whole_tasks(user, roles.VIEW)
    return tags.joined_in_bulk() if has_tasks else db.for_large_joins()


def hide_entries(user: Any, verdicts: Sequence[Verdict]) -> None:
    """Remove from verdicts the audit entries that the log would not show this user."""
    if roles.whole_tasks(user, roles.VIEW) is None:
        return
    explained = [(verdict, verdict.event.pk) for verdict in verdicts if verdict.event]
    entries = AuditEvent.objects.filter(pk__in={pk for _, pk in explained})
    shown = set(visible(user, entries).values_list("pk", flat=True))
    for verdict, pk in explained:
        if pk not in shown:
            verdict.event = None


def _wholly(user: Any, rows: QuerySet[M], parts: QuerySet[Any], of: str, job: str) -> QuerySet[M]:
    """
    Return the replays or audit entries all of whose dead letters the user may see.

    Their pages count and name every one.
    """
    if roles.whole_tasks(user, roles.VIEW) is None:
        return rows
    own = parts.filter(**{of: OuterRef("pk")})
    # A subquery with a limit is asked row by row, and stops at the first that is hidden.
    hidden = Subquery(roles.outside(user, roles.VIEW, own, job).values("pk")[:1])
    # Not all are known until the workers have been through them. Whoever chose them saw them all.
    bulk = BulkDecision.objects.filter(**{f"{of}_id": OuterRef("pk")})
    adding = bulk.filter(event__action=AuditEvent.Action.REPLAY) if of == "replay" else bulk
    is_known = Q(Exists(own), ~Exists(adding.filter(reached__lt=F("total"))))
    return rows.filter(IsNull(hidden, True), is_known | Q(Exists(bulk), actor_id=str(user.pk)))
