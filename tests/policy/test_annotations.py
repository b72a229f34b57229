"""Hints that name something which is imported only under TYPE_CHECKING."""

import sys
from datetime import date
from decimal import Decimal
from importlib import import_module

import pytest

from django_deadletter.policy.definitions import define_bridged
from django_deadletter.testing import run_jobs

pytestmark = pytest.mark.django_db

SOURCE = """
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeVar

from django.core.validators import MinValueValidator

from django_deadletter import task

if TYPE_CHECKING:
    import datetime as dt
    from collections.abc import Sequence
    from decimal import Decimal

    import a_heavy_library
    from nowhere import Missing


@task(idempotency_key="{count}")
def pay(
    count: Annotated[int, MinValueValidator(1)],
    thing: Missing[int] | None = None,
    amounts: Sequence[Decimal] = (),
    pair: tuple[dt.date, a_heavy_library.Frame] | None = None,
    limit: Annotated[Missing, MinValueValidator(1)] = 1,
) -> Missing:
    return repr([count, thing, amounts, pair])


@dataclass
class Line:
    price: Decimal
    note: Missing


T = TypeVar("T")
Pairs = list[tuple[T, "Missing"]]
if sys.version_info >= (3, 14):  # An older Python cannot parse it.
    exec("type Pairs[T] = list[tuple[T, Missing]]")


@task
def book(line: Line, pairs: Pairs[Decimal]):
    return f"{line!r} {pairs[0][0]!r}"


def bridged(order: Missing, cents: int) -> Missing: ...
"""
LATE = pytest.mark.skipif(sys.version_info < (3, 14), reason="Hints are evaluated at once.")


@pytest.fixture(params=["from __future__ import annotations", pytest.param("", marks=LATE)])
def module(request, tmp_path, monkeypatch, settings):
    (tmp_path / "late_hints.py").write_text(request.param + SOURCE)
    (tmp_path / "a_heavy_library.py").write_text("class Frame: ...")
    monkeypatch.syspath_prepend(tmp_path)
    settings.DEADLETTER = {"OVERRIDES": {"late_hints.bridged": {"idempotency_key": "{order}"}}}
    yield import_module("late_hints")
    del sys.modules["late_hints"]


def test_a_task_with_such_hints_is_declared_enqueued_and_run(module):
    module.pay.enqueue(1, thing={"any": "thing"})
    assert run_jobs()[0].return_value == repr([1, {"any": "thing"}, (), None])
    assert "a_heavy_library" not in sys.modules


def test_a_type_that_a_linter_moved_there_is_still_converted(module):
    module.pay.enqueue(1, amounts=[Decimal("1.50"), "2"], pair=(date(2026, 1, 2), "frame"))
    arrived = [1, None, [Decimal("1.50"), Decimal(2)], (date(2026, 1, 2), "frame")]
    assert run_jobs()[0].return_value == repr(arrived)


def test_a_dataclass_or_an_alias_may_have_such_a_hint_too(module):
    module.book.enqueue(module.Line(Decimal("1.50"), "note"), [(Decimal(2), 3)])
    assert run_jobs()[0].return_value == "Line(price=Decimal('1.50'), note='note') Decimal('2')"


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"count": "1"}, "Expected `int`"),
        ({"count": 1, "amounts": ["much"]}, "Invalid decimal"),
        ({"count": 1, "limit": 0}, "greater than or equal to 1"),
    ],
)
def test_the_rest_of_its_hints_still_count(module, kwargs, words):
    with pytest.raises(Exception, match=words):
        module.pay.enqueue(**kwargs)


def test_a_bridged_function_with_such_hints_has_its_policy(module):
    definition = define_bridged("late_hints.bridged", module.bridged)
    assert definition.policy.idempotency_key == "{order}"
    assert definition.arguments([7, 100], {}).by_name() == {"order": 7, "cents": 100}
