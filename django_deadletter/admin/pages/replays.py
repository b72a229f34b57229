"""The list of replays, and the page on which one is followed and controlled."""

from typing import Any

from django.contrib import admin
from django.core.paginator import Paginator
from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.conf import config
from ...core.text import as_json
from ...models import Replay, ReplayItem
from ...monitoring.inspection import approval, next_steps
from ...services import roles, selection
from ...services.bulk import decisions
from ...services.plans import Plan
from ...services.replay import controls, progress
from ...services.verdicts import Cause
from ...store.dead_letters.replays import HAS_STARTED
from ..actions.replay_controls import (
    ApproveReplayAction,
    CancelReplayAction,
    PauseReplayAction,
    ResumeReplayAction,
)
from ..base import ReadOnlyAdmin, badge, time_cell

_BLOCKED_SHOWN = 100
_CASES_SHOWN = 20
_FAILURES_SHOWN = 10
_MOST_CHECKED = 10_000


def _count(**filters: str) -> Subquery:
    # A subquery, so that only the replays on the page are counted.
    items = ReplayItem.objects.filter(replay=OuterRef("pk"), **filters)
    return Subquery(items.values("replay").annotate(count=Count("*")).values("count"))


class ReplayAdmin(ReadOnlyAdmin):
    list_display = ["number", "status", "short_reason", "actor", "succeeded", "confirmed"]
    list_display_links = ["number", "short_reason"]
    list_filter = ["state", "created_at"]
    detail_template = "replay.html"
    console_actions = [
        ApproveReplayAction,
        PauseReplayAction,
        ResumeReplayAction,
        CancelReplayAction,
    ]

    class Media:
        css = {"all": ["django_deadletter/replay.css"]}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Replay]:
        replays: QuerySet[Replay] = super().get_queryset(request)
        counts = {"total": _count(), "successes": _count(state="succeeded")}
        extra: dict[str, Any] = {"has_started": HAS_STARTED, **counts}
        return replays.annotate(**extra)

    @admin.display(description=_("reason"))
    def short_reason(self, replay: Replay) -> str:
        return Truncator(replay.reason).chars(100)

    @admin.display(description=_("state"), ordering="state")
    def status(self, replay: Replay) -> str:
        return badge(*progress.phase(replay))

    @admin.display(description=_("succeeded"))
    def succeeded(self, replay: Any) -> str:
        counts = {"part": replay.successes or 0, "total": replay.total or 0}
        return gettext("%(part)s of %(total)s") % counts

    @admin.display(description=_("confirmed"), ordering="created_at")
    def confirmed(self, replay: Replay) -> str:
        return time_cell(replay.created_at)

    def detail_context(self, request: HttpRequest, obj: Replay) -> dict[str, Any]:
        user: Any = request.user
        items = ReplayItem.objects.filter(replay=obj).order_by("pk")
        blocked = items.filter(state=ReplayItem.State.BLOCKED)[:_BLOCKED_SHOWN]
        counts, (phase, _label) = progress.outcomes(obj.pk), progress.phase(obj)
        is_running = obj.state in (Replay.State.PREPARING, Replay.State.RUNNING)
        batched = decisions.of_replay(obj.pk)
        # A page with a form to type in must not refresh itself.
        is_live = is_running or (obj.state == Replay.State.CANCELLED and counts["waiting"] > 0)
        # An approver always sees the risk. A halt has to be seen at once, however large.
        is_asked = obj.state == Replay.State.AWAITING_APPROVAL
        shows_risk = is_asked or (not is_running and 0 < counts["waiting"] <= _MOST_CHECKED)
        offered = controls.offered(obj, user)
        failed = controls.failed(obj, user) if "resume" in offered else Plan([])
        return {
            "replay": obj,
            "status": self.status(obj),
            "phase": phase,
            "total": sum(counts.values()),
            "batched": batched,
            "ended": progress.ended(counts),
            "counts": counts,
            "outcomes": [(state, counts[state.value]) for state in ReplayItem.State],
            "bar": _bar(counts),
            "open_again": 0 if is_running else progress.open_again(obj),
            "retried": items.filter(state=ReplayItem.State.RELEASED, was_retried=True).count(),
            "blocked": [(item, Cause(item.cause).label) for item in blocked],
            "held": next_steps.for_replay(obj),
            "why_halted": progress.why_halted(obj),
            "failures": progress.latest_failures(obj, _FAILURES_SHOWN)
            if roles.may(user, roles.VIEW)
            else [],
            "plan": controls.remaining(obj) if shows_risk else None,
            **(_for_approver(request, obj) if is_asked else {}),
            "controls": offered,
            "failed": failed,
            "retry": selection.sign(failed.selection, ResumeReplayAction.name),
            "is_own": controls.is_own(obj, user),
            "events": controls.audit_entries(obj),
            "canary": config().REPLAY_CANARY,
            "is_live": is_live,
            "is_running": is_running,
        }


def _for_approver(request: HttpRequest, replay: Replay) -> dict[str, Any]:
    changed = {"changed": approval.count_changed(replay)}
    if not roles.may(request.user, roles.VIEW):
        return changed
    page = Paginator(approval.letter_ids(replay), _CASES_SHOWN).get_page(request.GET.get("page"))
    cases = [
        (case, as_json(case.arguments, indent=2))
        for case in approval.cases(list(page), request.user)
    ]
    return {**changed, "cases": cases, "page": page}


def _bar(counts: dict[str, int]) -> list[tuple[str, str, str]]:
    """Return the progress bar's parts, as (outcome, start, width) in per cent."""
    total, start, parts = sum(counts.values()), 0, []
    for state in ("succeeded", "failed_same", "failed_new", "blocked", "cancelled", "released"):
        if count := counts[state]:
            parts.append((state, f"{start / total:.2%}", f"{count / total:.2%}"))
            start += count
    return parts
