"""A page about one dead letter: a GET shows its form, and a POST acts."""

from dataclasses import dataclass
from typing import Any, ClassVar

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path

from ..models import DeadLetter
from ..services import roles
from ..services.exceptions import Refused
from .base import ReadOnlyAdmin


@dataclass
class CasePage:
    admin: ReadOnlyAdmin
    request: HttpRequest
    letter: DeadLetter

    name: ClassVar[str]
    title: ClassVar[Any]
    permission: ClassVar[str]

    def get(self, error: str = "") -> HttpResponse:
        return self.render(f"{self.name}.html", error=error)

    def post(self) -> HttpResponse:
        raise NotImplementedError

    @classmethod
    def urls(cls, admin: ReadOnlyAdmin) -> list[URLPattern]:
        def view(request: HttpRequest, object_id: str) -> HttpResponse:
            page = cls(admin, request, admin.find(request, object_id))
            roles.require(page.user, cls.permission, [page.letter.pk])
            try:
                return page.post() if request.method == "POST" else page.get()
            except Refused as error:
                return page.get(str(error))

        name = f"django_deadletter_deadletter_{cls.name}"
        return [path(f"<object_id>/{cls.name}/", admin.guarded(view, cls.permission), name=name)]

    @property
    def user(self) -> Any:
        return self.request.user

    @property
    def letter_url(self) -> str:
        return self.admin.url("deadletter_change", self.letter.pk)

    def posted(self, name: str) -> str:
        return self.request.POST.get(name, "")

    def render(self, template: str, **context: Any) -> HttpResponse:
        shared = {"letter": self.letter, "back_url": self.letter_url}
        parents = [(self.admin.title_of(self.letter), self.letter_url)]
        return self.admin.page(
            self.request, f"casework/{template}", str(self.title), shared | context, parents
        )

    def leave(self, message: str, url: str = "", level: int = messages.SUCCESS) -> HttpResponse:
        self.admin.message_user(self.request, message, level)
        return HttpResponseRedirect(url or self.letter_url)
