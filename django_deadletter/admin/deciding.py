"""The two pages of a decision: a GET or a list action previews it, and a POST confirms it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from django.contrib import messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils.translation import gettext, ngettext

from ..services import roles
from ..services.plans import Plan, Receipt
from ..services.selection import Selection
from ..services.verdicts import Letters
from ..services.visibility import hide_entries
from ..store import replays
from . import lists
from .base import ReadOnlyAdmin

# Dead letters shown for each verdict.
EXAMPLES = 10


@dataclass
class Decision:
    admin: ReadOnlyAdmin
    request: HttpRequest

    name: ClassVar[str]
    title: ClassVar[Any]
    # Any of these opens the preview. The service knows which one a confirmation needs.
    permissions: ClassVar[tuple[str, ...]]

    @property
    def user(self) -> Any:
        return self.request.user

    def preview(self, letters: Letters) -> HttpResponse:
        raise NotImplementedError

    def confirm(self) -> HttpResponse:
        raise NotImplementedError

    @classmethod
    def urls(cls, admin: ReadOnlyAdmin) -> list[URLPattern]:
        def view(request: HttpRequest, object_id: str = "") -> HttpResponse:
            return cls(admin, request).respond(object_id)

        guarded = admin.guarded(view)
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
            return self.confirm()
        if object_id:
            return self.preview(replays.letters([self.admin.find(self.request, object_id).pk]))
        try:
            return self.preview(lists.matches(self.admin, self.request))
        except IncorrectLookupParameters:
            return self._refuse(gettext("That filter is not valid."))

    def form_context(self, error: str) -> dict[str, Any]:
        return {
            "error": error,
            "action_url": self.admin.url(f"deadletter_{self.name}"),
            "back_url": f"{self.list_url()}?{self.request.GET.urlencode()}".removesuffix("?"),
        }

    def leave(self, chosen: Selection, receipt: Receipt, onward: str = "") -> HttpResponse:
        """Say what was not done, and go `onward` or back to where the person came from."""
        warnings = explain(Plan(receipt.left_out), self.user)
        if gone := len(chosen) - len(receipt.done) - len(receipt.left_out):
            text = ngettext(
                "%(count)s dead letter no longer exists.",
                "%(count)s dead letters no longer exist.",
                gone,
            )
            warnings.append(text % {"count": gone})
        for warning in warnings:
            self.admin.message_user(self.request, warning, messages.WARNING)
        if len(chosen) == 1 and not gone:
            onward = onward or self.admin.url("deadletter_change", *chosen)
        return HttpResponseRedirect(onward or self.list_url())

    def refuse_preview(self) -> HttpResponse:
        return self._refuse(gettext("That preview is not valid, so nothing was done."))

    def list_url(self) -> str:
        return self.admin.url("deadletter_changelist")

    def _refuse(self, problem: str) -> HttpResponse:
        self.admin.message_user(self.request, problem, messages.ERROR)
        return HttpResponseRedirect(self.list_url())


def explain(left_out: Plan, user: Any) -> list[str]:
    hide_entries(user, left_out.verdicts)
    warnings = []
    for cause, group in left_out.by_cause.items():
        text = ngettext(
            "%(count)s dead letter was left out. %(cause)s.",
            "%(count)s dead letters were left out. For each: %(cause)s.",
            len(group),
        ) % {"count": len(group), "cause": cause.label}
        distinct = list({(verdict.event, verdict.other_job): verdict for verdict in group}.values())
        details = (f"{verdict.detail}." for verdict in distinct[:EXAMPLES] if verdict.detail)
        warnings.append(" ".join([text, *details]))
    return warnings
