"""The two pages of a decision: a GET or a list action previews it, and a POST confirms it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from django.contrib import messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.exceptions import PermissionDenied
from django.core.signing import BadSignature
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils.translation import gettext, ngettext

from ..models import DeadLetter, Job
from ..models.base import database
from ..replay import roles, selection, service
from ..replay.plans import Plan
from ..replay.selection import Selection
from ..replay.service import Receipt
from ..replay.verdicts import Letters
from ..store import replays
from .base import ReadOnlyAdmin
from .jobs import shown_values

# Dead letters shown for each verdict.
_EXAMPLES = 10


@dataclass
class Decision:
    admin: ReadOnlyAdmin
    request: HttpRequest

    name: ClassVar[str]
    title: ClassVar[Any]
    # Any of these opens the preview. The service knows which one a confirmation needs.
    permissions: ClassVar[tuple[str, ...]]

    def plan(self, letters: Letters) -> Plan:
        raise NotImplementedError

    def review(self, chosen: Selection) -> Plan:
        raise NotImplementedError

    def decide(self, chosen: Selection, user: Any, reason: str) -> Receipt:
        raise NotImplementedError

    def success(self, receipt: Receipt) -> str:
        raise NotImplementedError

    def context(self, plan: Plan) -> dict[str, Any]:
        return {}

    @classmethod
    def urls(cls, admin: ReadOnlyAdmin) -> list[URLPattern]:
        # The service opens its own transaction, with the locks and the isolation that it needs.
        @non_atomic_requests(using=database())
        def view(request: HttpRequest, object_id: str = "") -> HttpResponse:
            return cls(admin, request).respond(object_id)

        guarded = admin.admin_site.admin_view(view)
        name = f"django_deadletter_deadletter_{cls.name}"
        return [
            path(f"{cls.name}/", guarded, name=name),
            path(f"<object_id>/{cls.name}/", guarded, name=name),
        ]

    def is_allowed(self) -> bool:
        may = any(roles.may(self.request.user, permission) for permission in self.permissions)
        return may and self.admin.has_view_permission(self.request)

    def respond(self, object_id: str) -> HttpResponse:
        if not self.is_allowed():
            raise PermissionDenied
        if self.request.method == "POST":
            return self._confirm()
        if object_id:
            return self.preview(replays.letters([self.admin.find(self.request, object_id).pk]))
        try:
            return self.preview(self.admin.get_changelist_instance(self.request).queryset)
        except IncorrectLookupParameters:
            return self._refuse(gettext("That filter is not valid."))

    def preview(self, letters: Letters) -> HttpResponse:
        return self._render(self.plan(letters))

    def _render(self, plan: Plan, error: str = "") -> HttpResponse:
        groups = [group for group in (plan.ready, *plan.by_cause.values()) if group]
        shown = [verdict.letter for group in groups for verdict in group[:_EXAMPLES]]
        letters = DeadLetter.objects.in_bulk(shown)
        context = {
            "plan": plan,
            "selection": selection.sign(plan.selection, self.name),
            "groups": [
                {
                    "cause": group[0].cause,
                    "kind": group[0].kind,
                    "count": len(group),
                    "examples": [(v, letters.get(v.letter)) for v in group[:_EXAMPLES]],
                    "more": max(0, len(group) - _EXAMPLES),
                }
                for group in groups
            ],
            "error": error,
            "posted": self.request.POST,
            "reason_limit": service.REASON_LIMIT,
            "action_url": self.admin.url(f"deadletter_{self.name}"),
            "back_url": f"{self._list_url()}?{self.request.GET.urlencode()}".removesuffix("?"),
        }
        parents = []
        if len(plan.verdicts) == len(letters) == 1:
            (letter,) = letters.values()
            back = self.admin.url("deadletter_change", letter.pk)
            parents.append((self.admin.title_of(letter), back))
            context |= {"back_url": back, "values": shown_values(Job.objects.get(pk=letter.job_id))}
        template = f"confirm_{self.name}.html"
        return self.admin.page(
            self.request, template, self.title, context | self.context(plan), parents
        )

    def _confirm(self) -> HttpResponse:
        posted = self.request.POST
        try:
            chosen = selection.unsign(posted.get("selection", ""), self.name)
        except BadSignature:
            return self._refuse(gettext("That preview is not valid, so nothing was done."))
        try:
            receipt = self.decide(chosen, self.request.user, posted.get("reason", ""))
        except service.BadReason as error:
            return self._render(self.review(chosen), str(error))
        left_out = Plan(receipt.left_out)
        if not receipt.done and left_out.needs_choice:
            problem = gettext("Nothing was replayed. Tick the box to replay in spite of the error.")
            return self._render(left_out, problem)

        if receipt.done:
            self.admin.message_user(self.request, self.success(receipt), messages.SUCCESS)
        for warning in _explain(left_out):
            self.admin.message_user(self.request, warning, messages.WARNING)
        if len(chosen) == 1:
            return HttpResponseRedirect(self.admin.url("deadletter_change", *chosen))
        if receipt.replay and roles.may(self.request.user, "view_replay"):
            return HttpResponseRedirect(self.admin.url("replay_change", receipt.replay.pk))
        return HttpResponseRedirect(self._list_url())

    def _refuse(self, problem: str) -> HttpResponse:
        self.admin.message_user(self.request, problem, messages.ERROR)
        return HttpResponseRedirect(self._list_url())

    def _list_url(self) -> str:
        return self.admin.url("deadletter_changelist")


def _explain(left_out: Plan) -> list[str]:
    warnings = []
    for cause, group in left_out.by_cause.items():
        text = ngettext(
            "%(count)s dead letter was left out. %(cause)s.",
            "%(count)s dead letters were left out. %(cause)s.",
            len(group),
        ) % {"count": len(group), "cause": cause.label}
        distinct = list({(verdict.event, verdict.other_job): verdict for verdict in group}.values())
        details = (f"{verdict.detail}." for verdict in distinct[:_EXAMPLES] if verdict.detail)
        warnings.append(" ".join([text, *details]))
    return warnings
