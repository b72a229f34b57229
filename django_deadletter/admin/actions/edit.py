"""Edit a dead letter in two pages: the form, and the diff that is confirmed."""

import json
from dataclasses import asdict

from django.contrib import messages
from django.http import HttpResponse, HttpResponseRedirect, QueryDict
from django.utils.text import Truncator
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.text import as_json
from ...errors import UnknownTask
from ...models import AuditEvent
from ...payloads import encryption
from ...services import roles
from ...services.edit import editing
from ...services.edit.drafts import BadEdit
from ...services.edit.editing import Edit
from ...services.exceptions import BadReason, Refused
from ...services.replay import dry_run
from ...store.dead_letters import replays
from .base import LetterAction
from .edit_form import EditForm
from .replay import ReplayAction


class EditAction(LetterAction):
    name = "edit"
    title = _("Edit before the replay")
    template = "casework/edit.html"
    permission = roles.EDIT

    def version(self) -> None:
        return None  # The service compares the revision.

    def get(self, error: str = "") -> HttpResponse:
        return self._form(EditForm(editing.draft(self.letter), self.letter.revision))

    def post(self) -> HttpResponse:
        if "back" in self.request.POST:
            return self._go_back()
        return self._save() if "edit" in self.request.POST else self._preview()

    def repeated(self, event: AuditEvent) -> HttpResponse:
        return self._try_it()

    def refused(self, error: Refused) -> HttpResponse:
        return self.leave(error, messages.ERROR)

    def _preview(self) -> HttpResponse:
        form = EditForm(editing.draft(self.letter), self.letter.revision, self.request.POST)
        if wanted := form.wanted(self.letter.pk):
            try:
                return self._diff(wanted)
            except BadEdit as problem:
                if wanted.revision != self.letter.revision:
                    raise  # Its masks stand for values that are gone.
                form.refuse(problem.argument, str(problem))
        form.forget_secrets()
        return self._form(form)

    def _go_back(self) -> HttpResponse:
        try:
            typed = QueryDict(encryption.decrypt(self.posted("typed")))
        except UnknownTask:
            return self.get()
        form = EditForm(editing.draft(self.letter), self.letter.revision, typed)
        form.forget_secrets()
        return self._form(form)

    def _save(self) -> HttpResponse:
        try:
            wanted = Edit(**json.loads(encryption.decrypt(self.posted("edit"))))
        except (UnknownTask, TypeError):
            wanted = None
        if wanted is None or wanted.letter != self.letter.pk:
            raise BadEdit(gettext("That preview is not valid, so nothing was done."))
        try:
            editing.edit(wanted, user=self.user, reason=self.posted("reason"))
        except BadReason as error:
            return self._diff(wanted, str(error))
        self.tell(gettext("The edit was saved. Nothing runs until it is replayed."))
        return self._try_it()

    def _try_it(self) -> HttpResponse:
        """Say what a dry run finds, and go on to the replay, or back to the form if it fails."""
        pk = self.letter.pk
        found = dry_run.dry_run(replays.letters([pk]))
        if failure := found.failures.get(pk):
            text = gettext("But a dry run says that a replay would fail: %(problem)s")
            problem = Truncator(failure.message or failure.reason).chars(300)
            url = self.url("deadletter_edit", pk)
            return self.leave(text % {"problem": problem}, messages.ERROR, url)
        if found.checked:
            self.tell(gettext("A dry run found nothing wrong with its task or its arguments."))
        may_replay = ReplayAction.is_offered(self.user, self.letter)
        return HttpResponseRedirect(
            self.url("deadletter_replay", pk) if may_replay else self.back_url
        )

    def _form(self, form: EditForm) -> HttpResponse:
        job, has_begun = form.draft.job, form.draft.has_started_effects()
        return self.render(self.template, form=form, job=job, has_begun=has_begun)

    def _diff(self, wanted: Edit, error: str = "") -> HttpResponse:
        changes = [
            {**change, "old": as_json(change["old"]), "new": as_json(change["new"])}
            for change in editing.preview(wanted, user=self.user)
        ]
        # The edit is encrypted, because it may hold a new secret. That also keeps it unaltered.
        sealed = encryption.encrypt(json.dumps(asdict(wanted)))
        typed = self.posted("typed") or encryption.encrypt(self.request.POST.urlencode())
        return self.render(
            "casework/edit_diff.html", changes=changes, sealed=sealed, typed=typed, error=error
        )
