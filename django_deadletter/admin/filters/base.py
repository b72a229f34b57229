"""What every filter does, and how it reads a value from the address."""

import re
from typing import Any, ClassVar

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext


class Filter(admin.ListFilter):
    """
    A filter that queries only when it is drawn, so a preview or an export pays nothing for it.

    If it has a value that it cannot read, it matches nothing.
    """

    # Its part of the sidebar. With None, only other pages' links set it.
    template: Any = "django_deadletter/parts/filter.html"
    parameters: ClassVar[list[str]]
    # The value that applies when the address has none, and the value that lifts it.
    default: ClassVar[str] = ""
    everything: ClassVar[str | None] = None

    def __init__(self, request: HttpRequest, params: Any, model: Any, model_admin: Any) -> None:
        super().__init__(request, params, model, model_admin)
        # By parameter and then by text, what was read, and what is wrong with the rest.
        self.given: dict[str, dict[str, Any]] = {}
        self.problems: dict[str, dict[str, str]] = {}
        for name in self.parameters:
            for text in params.pop(name, [self.default] if self.default else []):
                try:
                    if (value := self.read(name, text)) is not None:
                        self.given.setdefault(name, {})[text] = value
                except ValueError as error:
                    self.problems.setdefault(name, {})[text] = str(error)
        self.kept = other_parameters(request, *self.parameters)

    def read(self, name: str, text: str) -> Any:
        """Return a parameter's value, or None if it is blank. Raise `ValueError` with advice."""
        return text

    def matching(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        raise NotImplementedError

    def title_of(self, name: str) -> Any:
        return self.title

    def label(self, changelist: Any, name: str, value: Any) -> Any:
        """Return a value as a chip shows it."""
        return value

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.problems:
            return queryset.none()
        return self.matching(queryset) if self.given else queryset

    def has_output(self) -> bool:
        return True

    def expected_parameters(self) -> list[Any]:
        return self.parameters

    def choice(self, changelist: Any, label: Any, selected: bool, **chosen: Any) -> dict[str, Any]:
        rest = changelist.get_query_string({**dict.fromkeys(self.parameters), **chosen})
        return {"display": label, "selected": selected, "query_string": rest}


def other_parameters(request: HttpRequest, *own: str) -> list[tuple[str, str]]:
    """Return the parameters that a form has to send along, so that the other filters stay."""
    given = ((name, text) for name, texts in request.GET.lists() for text in texts)
    return [(name, text) for name, text in given if name not in (*own, "p", "e")]


def read_choice(options: dict[str, Any], text: str) -> str:
    for value, label in options.items():
        if text.strip().casefold() in (value, str(label).casefold()):
            return value
    listed = ", ".join(map(str, options.values()))
    raise ValueError(gettext("Choose one of these: %(choices)s.") % {"choices": listed})


def read_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise ValueError(gettext("Give a whole number."))
    return int(text)
