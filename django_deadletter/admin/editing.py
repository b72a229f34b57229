"""The two pages of an edit: the form, and the diff that is confirmed."""

import json
from dataclasses import asdict

from django.contrib import messages
from django.http import HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core.text import as_json
from ..errors import UnknownTask
from ..models import Effect
from ..payloads import encryption
from ..services import roles
from ..services.edit import editing
from ..services.edit.drafts import BadEdit
from ..services.edit.editing import Edit
from ..services.exceptions import BadReason
from ..store import effects
from .cases import CasePage
from .edit_form import EditForm
from .replaying import Replaying


class Editing(CasePage):
    name = "edit"
    title = _("Edit before the replay")
    permission = roles.EDIT

    def get(self, error: str = "") -> HttpResponse:
        try:
            return self._form(EditForm(editing.draft(self.letter), self.letter.revision))
        except BadEdit as problem:
            return self.leave(str(problem), level=messages.ERROR)

    def post(self) -> HttpResponse:
        try:
            return self._save() if "edit" in self.request.POST else self._preview()
        except BadEdit as problem:
            return self.leave(str(problem), level=messages.ERROR)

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
        replays = Replaying(self.admin, self.request).is_allowed()
        onward = self.admin.url("deadletter_replay", self.letter.pk) if replays else ""
        return self.leave(gettext("The edit was saved. Nothing runs until it is replayed."), onward)

    def _form(self, form: EditForm) -> HttpResponse:
        job = form.draft.job
        recorded = effects.of_job(job, form.draft.definition.names)
        has_begun = recorded.exclude(state=Effect.State.NOT_PERFORMED).exists()
        return self.render("edit.html", form=form, job=job, has_begun=has_begun)

    def _diff(self, wanted: Edit, error: str = "") -> HttpResponse:
        changes = [
            {**change, "old": as_json(change["old"]), "new": as_json(change["new"])}
            for change in editing.preview(wanted, user=self.user)
        ]
        # Encrypted, because it may hold a new secret. So it cannot be altered either.
        sealed = encryption.encrypt(json.dumps(asdict(wanted)))
        return self.render("edit_diff.html", changes=changes, sealed=sealed, error=error)
