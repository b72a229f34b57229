"""Edit a dead letter in two pages: the form, and the diff that is confirmed."""

import json
from dataclasses import asdict

from django.contrib import messages
from django.http import HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core.text import as_json
from ...errors import UnknownTask
from ...payloads import encryption
from ...services import roles
from ...services.edit import editing
from ...services.edit.drafts import BadEdit
from ...services.edit.editing import Edit
from ...services.exceptions import BadReason, Refused
from .base import LetterAction
from .edit_form import EditForm
from .replay import ReplayAction


class EditAction(LetterAction):
    name = "edit"
    title = _("Edit before the replay")
    template = "casework/edit.html"
    permission = roles.EDIT

    def get(self, error: str = "") -> HttpResponse:
        return self._form(EditForm(editing.draft(self.letter), self.letter.revision))

    def post(self) -> HttpResponse:
        return self._save() if "edit" in self.request.POST else self._preview()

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
        may_replay = ReplayAction.is_allowed(self.user)
        url = self.admin.url("deadletter_replay", self.letter.pk) if may_replay else ""
        return self.leave(
            gettext("The edit was saved. Nothing runs until it is replayed."), url=url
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
        return self.render("casework/edit_diff.html", changes=changes, sealed=sealed, error=error)
