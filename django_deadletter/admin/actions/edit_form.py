"""The form of an edit. It is made from redacted values, and so it cannot show a secret."""

import json
import re
from typing import Any

from django import forms
from django.http import QueryDict
from django.utils.translation import gettext as _

from ...core.text import as_json, one_line
from ...payloads.redaction import MASK
from ...services.edit import editing, masks
from ...services.edit.changes import ABSENT
from ...services.edit.drafts import Draft

# Each argument takes two fields, and Django refuses a request with more than 1,000.
_MOST_ARGUMENTS = 200
# What a browser would not send back as it came.
_NOT_PLAIN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _ArgumentField(forms.Field):
    """A field for one argument. Text is typed as it is, and everything else as JSON."""

    def __init__(self, name: str, shown: Any) -> None:
        self.is_text = isinstance(shown, str) and not _NOT_PLAIN.search(shown)
        self.is_masked = shown is not ABSENT and masks.has_marker(shown)
        self.is_absent = shown is ABSENT
        text = shown if self.is_text else ""
        if not (self.is_text or self.is_absent):
            text = as_json(shown, indent=2)
        rows = min(text.count("\n") + 1 + len(text) // 100, 16)
        widget = forms.Textarea({"rows": rows}) if rows > 1 else forms.TextInput()
        widget.attrs |= {"spellcheck": "false", "autocapitalize": "off"}
        super().__init__(label=one_line(name), initial=text, widget=widget, required=False)


class EditForm(forms.Form):
    def __init__(self, draft: Draft, revision: int, data: QueryDict | None = None) -> None:
        super().__init__(data.copy() if data is not None else None, label_suffix="")
        self.draft, job = draft, draft.job
        names = list(draft.values)[:_MOST_ARGUMENTS]
        self.not_shown = len(draft.values) - len(names)
        self.locks = {name: lock for name in names if (lock := draft.lock(name))}
        # A name may be any text, and has to come back from a browser.
        self.keys = {
            name: name if name.isidentifier() else f"-{name.encode(errors='surrogatepass').hex()}"
            for name in names
            if name not in self.locks
        }
        for name, key in self.keys.items():
            self.fields[f"value.{key}"] = _ArgumentField(name, draft.shown(name))
            self.fields[f"json.{key}"] = forms.BooleanField(required=False)

        policy, overrides = draft.definition.policy, editing.overrides_of(job)
        queues = editing.queues_of(job)
        choices = [(name, name) for name in dict.fromkeys([job.queue, *queues])]
        self.fields["revision"] = forms.IntegerField(initial=revision, widget=forms.HiddenInput)
        self.fields["queue"] = forms.CharField(
            label=_("Queue"),
            initial=job.queue,
            required=False,
            widget=forms.Select(choices=choices) if queues else None,
        )
        self.fields["timeout"] = forms.FloatField(
            label=_("Time-out in seconds"),
            initial=overrides.get("timeout"),
            required=False,
            min_value=0.001,
            help_text=_("Empty is the task's own: %(value)g.") % {"value": policy.timeout},
        )
        self.fields["max_attempts"] = forms.IntegerField(
            label=_("Attempts"),
            initial=overrides.get("max_attempts"),
            required=False,
            min_value=1,
            help_text=_("Empty is the task's own: %(value)g.")
            % {"value": max(policy.max_attempts.values())},
        )

    def wanted(self, letter_id: int) -> editing.Edit | None:
        """Return the edit that the form asks for, or None if the form has errors."""
        self.full_clean()
        typed = {}
        for name, key in self.keys.items():
            if (text := self.data.get(f"value.{key}")) is not None:
                try:
                    typed[name] = self._parse(key, text.replace("\r\n", "\n"))
                except (ValueError, RecursionError) as error:
                    problem = _("This is not JSON, in which text needs double quotes. %(error)s")
                    self.refuse(name, problem % {"error": error})
        if self.errors:
            return None
        given = self.cleaned_data
        return editing.Edit(
            letter_id,
            given["revision"],
            arguments={name: value for name, value in typed.items() if value is not ABSENT},
            removed=tuple(name for name, value in typed.items() if value is ABSENT),
            queue=given["queue"] or None,
            overrides={name: given[name] for name in editing.RUN_OPTIONS if name in self.data},
        )

    def refuse(self, argument: str, problem: str) -> None:
        self.add_error(f"value.{self.keys[argument]}" if argument in self.keys else None, problem)

    def forget_secrets(self) -> None:
        """Reset the fields in which a secret was typed, so that the form can be shown again."""
        data: Any = self.data
        redactor = self.draft.redactor
        for name, key in self.keys.items():
            field = f"value.{key}"
            text, initial = data.get(field, ""), self.fields[field].initial
            is_secret = redactor.hides(name) or redactor.text(text).count(MASK) > text.count(MASK)
            if is_secret and text.replace("\r\n", "\n") != initial:
                data[field] = initial
                self.refuse(name, _("What you typed held a secret, so type it again."))

    def arguments(self) -> list[tuple[forms.BoundField, forms.BoundField]]:
        return [(self[f"value.{key}"], self[f"json.{key}"]) for key in self.keys.values()]

    def locked(self) -> list[tuple[str, str, str]]:
        """Return the arguments that cannot be edited, as (name, redacted value, why)."""
        shown = ((name, self.draft.shown(name), lock) for name, lock in self.locks.items())
        redactor = self.draft.redactor
        return [
            (one_line(redactor.text(name, 200)), as_json(redactor.value(value, 300)), lock)
            for name, value, lock in shown
            if value is not ABSENT
        ]

    def run(self) -> list[forms.BoundField]:
        return [self[name] for name in ("queue", *editing.RUN_OPTIONS)]

    def _parse(self, key: str, text: str) -> Any:
        field: Any = self.fields[f"value.{key}"]
        if field.is_text and not self.cleaned_data[f"json.{key}"]:
            return text
        return json.loads(text) if text.strip() else ABSENT
