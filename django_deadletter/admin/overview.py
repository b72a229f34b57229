"""The first page for whoever is on call."""

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path

from ..replay import roles
from .base import ReadOnlyAdmin


class OverviewAdmin(ReadOnlyAdmin):
    list_display_links = None

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return roles.may(request.user, roles.VIEW)

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.overview)
        return [
            path("", view, name="django_deadletter_deadletter_overview"),
            # The name under which the admin's index looks for it.
            path("", view, name="django_deadletter_overview_changelist"),
            path("<fingerprint>/", view, name="django_deadletter_deadletter_group"),
        ]

    def overview(self, request: HttpRequest, fingerprint: str = "") -> HttpResponse:
        return HttpResponseRedirect(self.url("deadletter_changelist"))
