"""`ConsoleAction`, the one way to declare something that a person can do in the console."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext

from ...models import AuditEvent, DeadLetter
from ...services import auditing, roles
from ...services.exceptions import Refused
from ...store import audit, db, submissions
from ...store.dead_letters import replays
from ..base import ReadOnlyAdmin, Unlogged, kept_filters, list_filters, local_time


class ConsoleAction:
    """
    A GET shows the action's form, and a POST calls its service. An instance is one request.

    Every action gets these from here, and `tests/admin/test_guarantees.py` holds each to them:

    - Its address says what it acts on and which list it came from, so both survive a login.
    - A form that is sent twice acts once, and both answers say that it was done.
    - A form whose subject has changed is not carried out.
    - Someone who may not do it is told who may.
    - A busy database gets a message, and the form can be sent again.
    - A writer is told when part of their text was masked.
    """

    # Its URL is named `admin:django_deadletter_<model>_<name>`.
    name: ClassVar[str]
    title: ClassVar[Any]
    template: ClassVar[str]
    # The permission that opens the form. The service checks it again, for the rows in question.
    permission: ClassVar[str]
    # Below the URL of the page's list.
    routes: ClassVar[Sequence[str]] = ("<object_id>/{name}/",)
    # Its entry in the menu above the list, if it can act on the ticked rows.
    menu_label: ClassVar[Any] = ""
    # The field whose text becomes the audit entry's reason.
    reason_field: ClassVar[str] = "reason"
    # For how long the same form with the same values counts as a repeat.
    repeat_window: ClassVar[timedelta] = timedelta(days=1)

    def __init__(self, admin: ReadOnlyAdmin, request: HttpRequest, object_id: str = "") -> None:
        self.admin, self.request, self.object_id = admin, request, object_id
        self.user: Any = request.user
        self._told: list[tuple[str, int]] = []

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

    # What an action fills in.

    def check_permission(self) -> None:
        if not self.is_allowed(self.user):
            roles.require(self.user, self.permission)

    def get(self, error: str = "") -> HttpResponse:
        """Show the form."""
        return self.render(self.template, error=error)

    def post(self) -> HttpResponse:
        """Call the service, and `leave` with a message."""
        raise NotImplementedError

    def open_from_menu(self) -> HttpResponse:
        """Answer the choice of its `menu_label`."""
        raise NotImplementedError

    def refused(self, error: Refused) -> HttpResponse:
        """Answer a service's refusal. By default, show the form again with the reason."""
        return self.get(str(error))

    def version(self) -> str | None:
        """
        Return text that changes with what the form says of its subject.

        The form sends it back as `seen`, and is shown again if it differs by then. It is None
        where the service compares a revision itself.
        """
        return None

    def repeated(self, event: AuditEvent) -> HttpResponse:
        """Answer a form that another request has carried out. The person has been told that."""
        return HttpResponseRedirect(self.back_url)

    @property
    def back_url(self) -> str:
        """The page that the person came from, and goes back to."""
        return self.list_url

    # What an action uses.

    @property
    def list_url(self) -> str:
        """The page's list, with the filters that it had when the person left it."""
        url = self.admin.url(f"{self.admin.opts.model_name}_changelist")
        return f"{url}?{list_filters(self.request)}".removesuffix("?")

    def url(self, name: str, *args: object) -> str:
        """Return the URL of another page about the same row, which keeps the list's filters too."""
        return self.admin.url(name, *args) + kept_filters(self.request)

    def posted(self, name: str) -> str:
        return self.request.POST.get(name, "")

    def render(self, template: str, **context: Any) -> HttpResponse:
        """Render a template. `context` may replace `title`, `back_url`, `seen` and `parents`."""
        title, parents = context.pop("title", self.title), context.pop("parents", ())
        context = {"back_url": self.back_url, "seen": self.version(), **context}
        return self.admin.page(self.request, template, str(title), context, parents)

    def tell(self, message: Any, level: int = messages.SUCCESS) -> None:
        # Messages are held back, because the request may yet turn out to be a repeat.
        self._told.append((str(message), level))

    def leave(self, message: Any, level: int = messages.SUCCESS, url: str = "") -> HttpResponse:
        """Redirect to `url`, or else back, and show a message there."""
        self.tell(message, level)
        return HttpResponseRedirect(url or self.back_url)

    # What every action does.

    def respond(self) -> HttpResponse:
        try:
            self.check_permission()
            response = self._submit() if self.request.method == "POST" else self._show()
        except PermissionDenied as error:
            return self.denied(error)
        except DatabaseError as error:
            if self.request.method != "POST" or not db.is_outage(error):
                raise
            return self._offer_to_try_again()
        for message, level in self._told:
            self.admin.message_user(self.request, message, level)
        return response

    def denied(self, error: PermissionDenied) -> HttpResponse:
        return self.admin.denied(self.request, error, back_url=self.back_url)

    def _show(self) -> HttpResponse:
        try:
            return self.get()
        except Refused as error:
            return self.refused(error)

    def _submit(self) -> HttpResponse:
        submission = submissions.Submission(self._form_key(), self.repeat_window)
        if earlier := submission.recorded():
            return self._answer_repeat(earlier)
        try:
            with submissions.carrying_out(submission):
                response = self._carry_out()
        except submissions.Repeated as repeat:
            return self._answer_repeat(repeat.event)
        # A request that waited for its twin's locks has found nothing left to do.
        if not submission.event and (earlier := submission.recorded()):
            return self._answer_repeat(earlier)
        self._tell_if_masked(submission.event)
        return response

    def _answer_repeat(self, event: AuditEvent) -> HttpResponse:
        self._told.clear()
        audit.with_replays([event])
        text = gettext("Done: %(what)s, at %(time)s. The form was sent twice, and acted once.")
        self.tell(text % {"what": event.summary, "time": local_time(event.at)})
        response = self.repeated(event)
        self._tell_if_masked(event)
        return response

    def _carry_out(self) -> HttpResponse:
        try:
            if "seen" in self.request.POST and self.version() not in (None, self.posted("seen")):
                return self.get(
                    gettext(
                        "This has changed since you opened the form, so nothing was done. "
                        "Look at it again, and confirm if you still want to."
                    )
                )
            return self.post()
        except Refused as error:
            return self.refused(error)

    def _form_key(self) -> str:
        """Return what a form's repeats share. Django masks the CSRF token anew for every page."""
        if not self.posted("csrfmiddlewaretoken"):
            return ""
        sent = [str(self.user.pk), self.request.path, sorted(self.request.POST.lists())]
        return salted_hmac("django_deadletter.form", ascii(sent), algorithm="sha256").hexdigest()

    def _tell_if_masked(self, event: AuditEvent | None) -> None:
        if event and (warning := auditing.masking(self.posted(self.reason_field), event.reason)):
            self.tell(warning, messages.WARNING)

    def _offer_to_try_again(self) -> HttpResponse:
        """Show a button that sends the very same form again. This page reads nothing."""
        posted = self.request.POST.lists()
        sent = [(name, Unlogged(text)) for name, texts in posted for text in texts]
        context = {"sent": sent, "back_url": self.list_url}
        return self.admin.page(self.request, "busy.html", gettext("Try again"), context)


class RowAction(ConsoleAction):
    """An action on the one row that its URL names. Templates get the row by `row_name`."""

    row_name: ClassVar[str]

    @cached_property
    def row(self) -> Any:
        return self.admin.find(self.request, self.object_id)

    def version(self) -> str | None:
        return str(self.row.state)

    @property
    def back_url(self) -> str:
        return self.url(f"{self.admin.opts.model_name}_change", self.row.pk)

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
        roles.require(self.user, self.permission, [self.letter.pk])

    def version(self) -> str | None:
        return str(self.letter.revision)

    def denied(self, error: PermissionDenied) -> HttpResponse:
        may = self.admin.offered_actions(self.request, self.letter)
        return self.admin.denied(
            self.request, error, back_url=self.back_url, letter=self.letter, may=may
        )
