"""`ConsoleAction`, the one way to declare something that a person can do in the console."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path

from ...models import DeadLetter
from ...services import roles
from ...services.exceptions import Refused
from ...store.dead_letters import replays
from ..base import ReadOnlyAdmin


class ConsoleAction:
    """A GET shows the action's form, and a POST calls its service. An instance is one request."""

    # Its URL is named `admin:django_deadletter_<model>_<name>`.
    name: ClassVar[str]
    title: ClassVar[Any]
    template: ClassVar[str]
    # The permission that opens the form. The service checks it again, for the rows in question.
    permission: ClassVar[str]
    # Below the URL of the page's list.
    routes: ClassVar[Sequence[str]] = ("<object_id>/{name}/",)

    def __init__(self, admin: ReadOnlyAdmin, request: HttpRequest, object_id: str = "") -> None:
        self.admin, self.request, self.object_id = admin, request, object_id
        self.user: Any = request.user

    @classmethod
    def urls(cls, admin: ReadOnlyAdmin) -> list[URLPattern]:
        @admin.guarded
        def view(request: HttpRequest, object_id: str = "") -> HttpResponse:
            return cls(admin, request, object_id).respond()

        name = f"django_deadletter_{admin.opts.model_name}_{cls.name}"
        slug = cls.name.replace("_", "-")
        return [path(route.format(name=slug), view, name=name) for route in cls.routes]

    @classmethod
    def is_allowed(cls, user: Any) -> bool:
        return roles.may(user, cls.permission)

    @classmethod
    def is_offered(cls, user: Any, row: Any) -> bool:
        """Return whether the page of this row shows the action's button, as `may.<name>`."""
        return cls.is_allowed(user)

    def respond(self) -> HttpResponse:
        self.check_permission()
        try:
            return self.post() if self.request.method == "POST" else self.get()
        except Refused as error:
            return self.refused(error)

    def check_permission(self) -> None:
        if not self.is_allowed(self.user):
            raise PermissionDenied

    def get(self, error: str = "") -> HttpResponse:
        """Show the form."""
        return self.render(self.template, error=error)

    def post(self) -> HttpResponse:
        """Call the service, and `leave` with a message."""
        raise NotImplementedError

    def refused(self, error: Refused) -> HttpResponse:
        """Answer a service's refusal. By default, show the form again with the reason."""
        return self.get(str(error))

    def posted(self, name: str) -> str:
        return self.request.POST.get(name, "")

    @property
    def back_url(self) -> str:
        """The page that the person came from, and goes back to."""
        return self.admin.url(f"{self.admin.opts.model_name}_changelist")

    def render(self, template: str, **context: Any) -> HttpResponse:
        """Render a template. `context` may replace `title`, `back_url` and `parents`."""
        title, parents = context.pop("title", self.title), context.pop("parents", ())
        context = {"back_url": self.back_url, **context}
        return self.admin.page(self.request, template, str(title), context, parents)

    def tell(self, message: Any, level: int = messages.SUCCESS) -> None:
        self.admin.message_user(self.request, str(message), level)

    def leave(self, message: Any, level: int = messages.SUCCESS, url: str = "") -> HttpResponse:
        """Redirect to `url`, or else back, and show a message there."""
        self.tell(message, level)
        return HttpResponseRedirect(url or self.back_url)


class RowAction(ConsoleAction):
    """An action on the one row that its URL names. Templates get the row by `row_name`."""

    row_name: ClassVar[str]

    @cached_property
    def row(self) -> Any:
        return self.admin.find(self.request, self.object_id)

    @property
    def back_url(self) -> str:
        return self.admin.url(f"{self.admin.opts.model_name}_change", self.row.pk)

    def render(self, template: str, **context: Any) -> HttpResponse:
        parents = [(self.admin.title_of(self.row), self.back_url)]
        return super().render(template, parents=parents, **{self.row_name: self.row}, **context)


class LetterAction(RowAction):
    """An action on one dead letter. Its template extends `casework/case.html`."""

    row_name = "letter"

    @property
    def letter(self) -> DeadLetter:
        letter: DeadLetter = self.row
        return letter

    @classmethod
    def is_offered(cls, user: Any, row: DeadLetter) -> bool:
        return roles.covers(user, cls.permission, replays.letters([row.pk]))

    def check_permission(self) -> None:
        super().check_permission()
        roles.require(self.user, self.permission, [self.letter.pk])
