"""What the console's pages share: Django's list, a read-only detail page, and actions."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import wraps
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import django
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError
from django.db.models import QuerySet
from django.db.transaction import non_atomic_requests
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.template.response import TemplateResponse
from django.urls import URLPattern, reverse
from django.utils import timezone
from django.utils.cache import add_never_cache_headers
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables

from ..models.base import database
from ..payloads.redaction import MASK
from ..services import auditing, roles
from ..services.visibility import visible
from ..store import db
from . import lists, refreshing, refusals

if TYPE_CHECKING:
    from .actions.base import ConsoleAction

    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin

# The parameter in which Django's list hands its filters to the pages that it links to.
KEPT = "_changelist_filters"
# The same, for the filters of the dead letters' list on a page that belongs to another list.
KEPT_LETTERS = "_letter_filters"


class Unlogged(str):
    """
    Text whose `repr` is a mask.

    At DEBUG, Django logs a template's whole context for each variable that the template lacks.
    """

    def __repr__(self) -> str:
        return MASK


def list_filters(request: HttpRequest) -> str:
    """Return the query that the list had when the person left it for this page."""
    return QueryDict(request.GET.get(KEPT, "")).urlencode()


def kept_filters(request: HttpRequest) -> str:
    """Return what to add to a link, so that the page behind it can lead back to the same list."""
    return f"?{urlencode({KEPT: query})}" if (query := list_filters(request)) else ""


def badge(state: str, label: str) -> str:
    return format_html('<span class="dl-badge dl-{}">{}</span>', state, label)


def local_time(at: datetime) -> str:
    return f"{timezone.localtime(at) if at.tzinfo else at:%Y-%m-%d %H:%M:%S}"


def time_cell(at: datetime) -> str:
    """Return a time for a list's cell. In a narrow list, the time goes under the date."""
    return format_html("<time><span>{}</span> <span>{}</span></time>", *local_time(at).split())


def task_name(name: str) -> str:
    """Return a task's name as HTML, with the function set apart from its module."""
    module, dot, function = name.rpartition(".")
    return format_html('<span class="dl-module">{}{}</span><wbr>{}', module, dot, function)


class ReadOnlyAdmin(_ModelAdmin):
    """A page of the console. Rows change only through services, so nobody gets Django's form."""

    ordering = ["-pk"]
    paginator = lists.ClampingPaginator
    list_display_links = ["number", "task_name"]
    # The full count would read the whole table on every page.
    show_full_result_count = False
    # Our filters show their own counts, at a fraction of the cost.
    show_facets = admin.ShowFacets.NEVER
    change_list_template = "django_deadletter/list.html"
    detail_template: str
    # The permission to view, for a model that has none of its own.
    view_permission = ""
    # What people can do on these pages. CONTRIBUTING.md says how to add one.
    console_actions: Sequence[type["ConsoleAction"]] = ()
    # Django's actions are off, the site's too: they would get the rows with no redaction or audit.
    actions = None

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return roles.may(request.user, self._to_view)

    @property
    def _to_view(self) -> str:
        return self.view_permission or f"view_{self.opts.model_name}"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return visible(request.user, super().get_queryset(request))

    @property
    def urls(self) -> list[URLPattern]:
        patterns = self.get_urls()
        for pattern in patterns:
            pattern.callback = self._explaining(pattern.callback)
        return patterns

    def _explaining(self, view: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a view, so that a refusal or a busy database gets words and not an error page."""

        @wraps(view)
        def explained(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            try:
                return view(request, *args, **kwargs)
            except PermissionDenied as error:
                return self.denied(request, error)
            except DatabaseError as error:
                if not db.is_outage(error):
                    raise
                # Not even the user may be readable, so the admin's own frame is left out.
                text = _("The database is busy or out of reach. Reload this page in a moment.")
                return HttpResponse(text, "text/plain; charset=utf-8", status=503)

        return explained

    def denied(self, request: HttpRequest, error: PermissionDenied, **context: Any) -> HttpResponse:
        """Answer 403, with a page that says who may do it."""
        back_url = self.url(f"{self.opts.model_name}_changelist")
        if not self.has_view_permission(request):
            error = roles.NotAllowed("", self._to_view)
            back_url = reverse("admin:index", current_app=self.admin_site.name)
        context = {"back_url": back_url, **refusals.denial(request.user, error), **context}
        response = self.page(request, "denied.html", _("You may not do this"), context)
        response.status_code = 403
        add_never_cache_headers(response)
        return response

    def get_urls(self) -> list[URLPattern]:
        return self.action_urls() + super().get_urls()

    def action_urls(self) -> list[URLPattern]:
        return [url for action in self.console_actions for url in action.urls(self)]

    def allowed_actions(self, request: HttpRequest) -> dict[str, bool]:
        """Return, by name, whether the user has each action's permission."""
        return {action.name: action.is_allowed(request.user) for action in self.console_actions}

    def offered_actions(self, request: HttpRequest, obj: Any) -> dict[str, bool]:
        """Return, by name, whether this row's page shows each action's button."""
        return {each.name: each.is_offered(request.user, obj) for each in self.console_actions}

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[lists.ConsoleChangeList]:
        return lists.ConsoleChangeList

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        for action in self.console_actions:
            if action.menu_label and action.name == request.POST.get("action"):
                return action(self, request).open_from_menu()
        frame = self._frame(request, capfirst(str(self.opts.verbose_name_plural)))
        frame |= {"may": self.allowed_actions(request), "menu": self._menu(request)}
        return super().changelist_view(request, frame | (extra_context or {}))

    def get_list_display(self, request: HttpRequest) -> Any:
        return ["action_checkbox", *self.list_display] if self._menu(request) else self.list_display

    def _menu(self, request: HttpRequest) -> list[tuple[str, Any]]:
        """Return the name and label of each action that the user may do to ticked rows."""
        listed = (action for action in self.console_actions if action.menu_label)
        return [(each.name, each.menu_label) for each in listed if each.is_allowed(request.user)]

    @admin.display(description="#", ordering="pk")
    def number(self, obj: Any) -> str:
        return str(obj.pk)

    def detail_context(self, request: HttpRequest, obj: Any) -> dict[str, Any]:
        raise NotImplementedError

    def change_view(
        self,
        request: HttpRequest,
        object_id: str,
        form_url: str = "",
        extra_context: dict[str, Any] | None = None,
    ) -> HttpResponse:
        if request.method == "POST" or not self.has_view_permission(request):
            raise PermissionDenied
        obj = self.find(request, object_id)
        context = self.detail_context(request, obj) | (extra_context or {})
        return self.page(request, self.detail_template, self.title_of(obj), context)

    def guarded(self, view: Callable[..., Any]) -> Callable[..., Any]:
        """
        Wrap one of the console's own views, so that it needs the permission to view this page.
        """

        # A service opens its own transaction. An error report must not repeat what was typed.
        @non_atomic_requests(using=database())
        @sensitive_post_parameters()
        @sensitive_variables()
        def checked(request: HttpRequest, **kwargs: str) -> Any:
            if not self.has_view_permission(request):
                raise PermissionDenied
            return view(request, **kwargs)

        # `admin_view` also forbids every cache to keep the answer.
        return self.admin_site.admin_view(checked)

    def find(self, request: HttpRequest, object_id: str) -> Any:
        if (obj := self.get_object(request, object_id)) is None:
            raise Http404
        return obj

    def title_of(self, obj: Any) -> str:
        return f"{capfirst(self.opts.verbose_name)} {obj.pk}"

    def url(self, name: str, *args: object) -> str:
        """Return the URL of one of the console's pages on this site, such as "job_change"."""
        view = f"admin:django_deadletter_{name}"
        return reverse(view, args=args, current_app=self.admin_site.name)

    def page(
        self,
        request: HttpRequest,
        template: str,
        title: str,
        context: dict[str, Any],
        parents: Sequence[tuple[Any, str]] = (),
    ) -> HttpResponse:
        """Render a page. `parents` are the breadcrumbs between the list and this page."""
        shared = {
            # Only a page that asks reads the messages, because reading uses them up.
            "is_still": lambda: refreshing.is_still(request),
            **self.admin_site.each_context(request),
            **self._frame(request, title, parents),
            "posted": {name: Unlogged(text) for name, text in request.POST.items()},
            "reason_limit": auditing.REASON_LIMIT,
        }
        return TemplateResponse(request, f"django_deadletter/{template}", shared | context)

    def _frame(
        self, request: HttpRequest, title: str, parents: Sequence[tuple[Any, str]] = ()
    ) -> dict[str, Any]:
        """Return what page.html draws around a page."""
        request.current_app = site = self.admin_site.name
        app = reverse("admin:app_list", args=[self.opts.app_label], current_app=site)
        changelist = self.url(f"{self.opts.model_name}_changelist")
        filtered = f"{changelist}?{query}" if (query := list_filters(request)) else ""
        way_back = filtered
        if query := QueryDict(request.GET.get(KEPT_LETTERS, "")).urlencode():
            way_back = f"{self.url('deadletter_changelist')}?{query}"
        breadcrumbs = [
            (_("Home"), reverse("admin:index", current_app=site)),
            (self.opts.app_config.verbose_name, app),
            (capfirst(self.opts.verbose_name_plural), filtered or changelist),
            *parents,
        ]
        return {
            "title": title,
            "opts": self.opts,
            "navigation": self._navigation(request),
            "kept": kept_filters(request),
            "way_back": way_back,
            "breadcrumbs": breadcrumbs,
            "breadcrumbs_are_a_list": django.VERSION >= (6, 1),
        }

    def _navigation(self, request: HttpRequest) -> list[tuple[str, str, bool]]:
        here = request.resolver_match.url_name if request.resolver_match else ""
        current = f"{self.opts.model_name}_changelist"
        if str(here).endswith(("_overview", "_group")):
            current = "deadletter_overview"
        elif str(here).endswith("_search"):
            current = ""
        pages = [
            (_("Overview"), "deadletter_overview", roles.VIEW),
            (_("Dead letters"), "deadletter_changelist", roles.VIEW),
            (_("Pauses"), "pause_changelist", roles.VIEW),
            (_("Replays"), "replay_changelist", "view_replay"),
            (_("Jobs"), "job_changelist", "view_job"),
            (_("Tasks"), "taskactivity_changelist", "view_job"),
            (_("Workers"), "worker_changelist", roles.VIEW),
            (_("Schedules"), "schedule_changelist", "view_job"),
            (_("Audit log"), "auditevent_changelist", "view_auditevent"),
        ]
        allowed = (page for page in pages if roles.may(request.user, page[2]))
        return [(label, self.url(name), name == current) for label, name, _permission in allowed]
