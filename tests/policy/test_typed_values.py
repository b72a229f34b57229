"""Arguments and results arrive as their type hints say, and are JSON everywhere else."""

import json
import pickle
from collections import deque
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag, IntEnum
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
    Unpack,
)
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ValidationError
from django.core.validators import MinValueValidator
from django.db.models import TextChoices
from typing_extensions import TypeAliasType

from django_deadletter import current_job, enqueue_many, task
from django_deadletter.bridges.streams import consume
from django_deadletter.core.compat import BaseTaskBackend, signals
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.models import DeadLetter, Job
from django_deadletter.policy import keys
from django_deadletter.services.edit.drafts import BadEdit, Draft
from django_deadletter.testing import assert_enqueued, run_jobs

pytestmark = pytest.mark.django_db

ID = UUID(int=0xABC)
PRICE = Decimal("19.90")
DAY = date(2026, 1, 2)
NOON = datetime(2026, 1, 2, 12, 0, 0, 5, tzinfo=UTC)
T = TypeVar("T")
OrderId = NewType("OrderId", UUID)
Prices = TypeAliasType("Prices", list[Decimal])


class Speed(Enum):
    FAST = "fast"
    BY_DAY = DAY
    PAIR = (1, 2)


class Size(TextChoices):
    BIG = "big"


class Level(IntEnum):
    HIGH = 1


class Access(Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True, slots=True)
class Line:
    price: Annotated[Decimal, MinValueValidator(Decimal(0))]
    parts: "list[Line]" = field(default_factory=list)
    due: date = None


@dataclass(frozen=True)
class Discounted(Line):
    percent: int = 0


@dataclass
class Box(Generic[T]):
    item: T
    count: int = field(init=False, default=0)


@dataclass
class DayBox(Box[date]): ...


@dataclass
class Gross:
    cents: int

    def __post_init__(self):
        if self.cents < 0:
            raise ValueError("below zero")
        self.cents *= 2


class Row(TypedDict):
    day: date
    price: "NotRequired[Decimal]"


class Point(NamedTuple):
    day: date
    count: int = 0


def counted_box():
    box = Box(PRICE)
    box.count = 3
    return box


received = []


def echo(value):
    received.append(value)
    return value


@pytest.fixture
def hinted(monkeypatch, settings):
    """Makes a task with one hint for its parameter and its result."""
    received.clear()
    settings.DEADLETTER = {}  # Forgets the definition of the last one.

    def make(hint):
        monkeypatch.setattr(echo, "__dict__", {})
        monkeypatch.setattr(echo, "__annotations__", {"value": hint, "return": hint})
        monkeypatch.setitem(globals(), "echo_later", made := task(echo))
        return made

    return make


@pytest.fixture
def use_backend(settings):
    def use(name):
        package = BaseTaskBackend.__module__.removesuffix(".base")
        settings.TASKS = {"default": {"BACKEND": f"{package}.{name}"}}

    return use


def assert_same(arrived, sent):
    assert (arrived, type(arrived)) == (sent, type(sent))
    if not isinstance(sent, set | frozenset):
        assert repr(arrived) == repr(sent)


TYPED = [
    (UUID, ID, str(ID)),
    (Decimal, PRICE, "19.90"),
    (date, DAY, "2026-01-02"),
    (time, time(9, 30), "09:30:00"),
    (datetime, NOON, "2026-01-02T12:00:00.000005+00:00"),
    (datetime, datetime(2026, 1, 2), "2026-01-02T00:00:00"),
    (timedelta, timedelta(days=-1, microseconds=1), -86399.999999),
    (Speed, Speed.FAST, "fast"),
    (Speed, Speed.BY_DAY, "2026-01-02"),
    (Speed, Speed.PAIR, [1, 2]),
    (Size, Size.BIG, "big"),
    (Access, Access.READ | Access.WRITE, 3),
    (Literal[Speed.FAST, "other"], Speed.FAST, "fast"),
    (OrderId | None, ID, str(ID)),
    (UUID | None, None, None),
    (date | datetime, NOON, NOON.isoformat()),
    (UUID | int, 7, 7),
    (timedelta | int, timedelta(seconds=5), 5.0),
    (Prices, [PRICE], ["19.90"]),
    (Annotated[list[timedelta], msgspec.Meta(max_length=1)], [timedelta(0)], [0.0]),
    (tuple[date, str, Any], (DAY, "2026-01-02", [1]), ["2026-01-02", "2026-01-02", [1]]),
    (tuple[Level, ...], (Level.HIGH,), [1]),
    (frozenset[int], frozenset({16, 9, 10}), [9, 10, 16]),
    (Mapping[UUID, list[Decimal | None]], {ID: [PRICE, None]}, {str(ID): ["19.90", None]}),
    (dict[int, str], {1: "2"}, {"1": "2"}),
    (dict[Level, date], {Level.HIGH: DAY}, {"1": "2026-01-02"}),
    (Row, {"other": 1, "day": DAY}, {"other": 1, "day": "2026-01-02"}),
    (Point, Point(DAY, 2), ["2026-01-02", 2]),
    (DayBox, DayBox(DAY), {"item": "2026-01-02", "count": 0}),
    (deque[date], deque([DAY]), ["2026-01-02"]),
    (Box[Decimal], counted_box(), {"item": "19.90", "count": 3}),
    (
        Line | Discounted,
        Discounted(PRICE, [Line(PRICE, due=DAY)]),
        {
            "price": "19.90",
            "parts": [{"price": "19.90", "parts": [], "due": "2026-01-02"}],
            "due": None,
            "percent": 0,
        },
    ),
]


@pytest.mark.parametrize(("hint", "value", "stored"), TYPED)
def test_a_value_or_its_json_is_stored_as_json_and_arrives_as_hinted(hinted, hint, value, stored):
    declared = hinted(hint)
    declared.enqueue(value)
    enqueue_many(declared, [{"value": stored}])
    assert json.loads(Job.objects.earliest("pk").payload)["args"] == [stored]
    assert len(assert_enqueued(declared, value)) == 2

    for result, arrived in zip(run_jobs(), received, strict=True):
        assert_same(arrived, value)
        assert_same(result.return_value, value)


def test_they_arrive_the_same_under_the_immediate_backend(hinted, use_backend):
    for hint, value, stored in TYPED:
        use_backend("immediate.ImmediateBackend")
        declared = hinted(hint)
        for result in declared.enqueue(value), async_to_sync(declared.aenqueue)(value=stored):
            assert_same(received.pop(0), value)
            assert_same(result.return_value, value)
            assert result.task == declared
    with pytest.raises(TypeError, match="a float is not exact"):
        declared.enqueue(Line(1.5))


@pytest.mark.parametrize(
    ("hint", "given", "arrived"),
    [
        (timedelta, "PT90S", timedelta(seconds=90)),
        (Decimal, 5, Decimal(5)),
        (UUID, ID.hex.upper(), ID),
        (datetime, "2026-01-02 12:00:00.000005Z", NOON),
        (datetime, *[datetime(1900, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))] * 2),
        (Line, {"price": PRICE}, Line(PRICE)),
        (Iterable[date], (DAY,), [DAY]),
        (date | str, "2026-01-02", "2026-01-02"),
        (list[Decimal | str | None], ["1"], ["1"]),
        (tuple[int, *tuple[str, ...]], [1, "a", "b"], [1, "a", "b"]),
        (str, Size.BIG, "big"),
    ],
)
def test_other_forms_that_fit_are_accepted(hinted, hint, given, arrived):
    hinted(hint).enqueue(given)
    run_jobs()
    assert received == [arrived]


@pytest.mark.parametrize(
    ("hint", "value", "words"),
    [
        (Decimal, 19.9, ": a float is not exact"),
        (dict[str, Line], {"a": Line(1.5)}, r"\['a'\].price: a float is not exact"),
        (Line, {"price": 1.5}, "a float is not exact"),
        (Line, {"price": "1", "dew": None}, "Line has no field 'dew'"),
        (Line, {}, "missing.*price"),
        (Line, Discounted(PRICE), "Discounted would arrive as Line"),
        (Gross, Gross(1), "cents: its class changes it"),
        (Gross, {"cents": -1}, "below zero"),
        (Row, {"price": "1"}, "missing required field `day`"),
        (list[Row], [{"day": "soon"}], r"Invalid RFC3339.*\$\[0\].day"),
        (Row, {"day": DAY, "other": ID}, "UUID would arrive as str"),
        (date, NOON, "Invalid RFC3339"),
        (Level, True, "Invalid enum value"),
        (timedelta, 1e300, "out of range"),
        (timedelta | float, timedelta(1), "timedelta would arrive as float"),
        (dict[str, date], {1: DAY}, "int would arrive as str"),
        (tuple[date, date], [DAY], "length 2"),
        (list[UUID], {ID}, "Pass a list"),
        (Annotated[list[UUID], msgspec.Meta(max_length=1)], [ID, ID], "length <= 1"),
        (Box, Box(PRICE), "item: this Decimal would arrive as str"),
        *[(hint, ID, "type hint that names it") for hint in (Any, str, UUID | str, "Nowhere")],
    ],
)
def test_what_would_not_arrive_as_it_was_passed_is_refused(hinted, hint, value, words):
    with pytest.raises(TypeError, match=f"^Argument 'value'.*{words}"):
        hinted(hint).enqueue(value)
    assert not Job.objects.exists()


def test_validators_get_the_converted_value_also_in_a_dataclass(hinted):
    with pytest.raises(ValidationError, match="greater than or equal to 0"):
        hinted(list[Line] | None).enqueue([{"price": "-1"}])


@task(secret_args=["pin"])
def unlock(pin: str, speed: Speed): ...


def test_a_refusal_quotes_no_secret():
    with pytest.raises(TypeError, match=r"Invalid enum value '\[redacted\]'") as refusal:
        unlock.enqueue("open-sesame", "open-sesame")
    assert refusal.value.__context__ is None


@dataclass
class Login:
    api_key: UUID
    since: date


def test_a_secret_field_is_encrypted_and_still_arrives_as_hinted(hinted):
    hinted(Login).enqueue(Login(ID, DAY))
    assert str(ID) not in str(Job.objects.values().get())
    run_jobs()
    assert received == [Login(ID, DAY)]


def test_a_stored_float_or_a_field_that_is_gone_still_runs(hinted):
    hinted(Line).enqueue(Line(PRICE))
    Job.objects.update(payload='{"args":[],"kwargs":{"value":{"price":19.9,"gone":1}}}')
    run_jobs()
    assert received == [Line(Decimal("19.9"))]


@task(takes_context=True)
async def spread(context, first: date, /, *days: date, **prices: Decimal) -> str:
    return repr([first, days, prices])


@task
def unpacked(**row: Unpack[Row]) -> str:
    return repr(row)


@pytest.mark.parametrize("backend", ["", "immediate.ImmediateBackend"])
def test_the_rest_of_the_arguments_follow_their_hints_in_async_code_too(use_backend, backend):
    if backend:
        use_backend(backend)
    results = [spread.enqueue(DAY, DAY, "2026-01-02", tea=PRICE), unpacked.enqueue(day=DAY)]
    first, second = run_jobs() or results
    assert first.return_value == repr([DAY, (DAY, DAY), {"tea": PRICE}])
    assert second.return_value == repr({"day": DAY})


def from_cents(arguments, version):
    received.append(arguments)
    return {"order": arguments["order"], "amount": Decimal(arguments["cents"]) / 100}


def look(**arguments):
    received.append(arguments)


@task(
    idempotency_key="{order}:{at}:{speed}:{wait}",
    tags=["amount:{amount}"],
    version=2,
    upgrade=from_cents,
    precheck=look,
)
def bill(
    order: UUID,
    amount: Decimal,
    at: datetime = NOON,
    speed: Speed = Speed.FAST,
    wait: timedelta = timedelta(minutes=1),
) -> Decimal:
    return amount * 2


def test_a_key_is_the_same_for_a_value_its_text_and_its_default():
    bill.enqueue(ID, PRICE, NOON, Speed.FAST, timedelta(minutes=1))
    bill.enqueue(str(ID), "19.90", NOON.isoformat(), "fast", 60.0)
    bill.enqueue(ID, PRICE)
    digest = keys.digest(f"{ID}:{NOON.isoformat()}:fast:60.0")
    assert [job.key_digest for job in Job.objects.all()] == [digest] * 3
    assert len(assert_enqueued(bill, at=NOON.astimezone(ZoneInfo("Asia/Tokyo")))) == 3
    with pytest.raises(AssertionError):
        assert_enqueued(bill, amount=Decimal(20))


def test_upgrade_sees_json_and_a_precheck_sees_values():
    received.clear()
    bill.enqueue(ID, PRICE)
    old = {"order": str(ID), "cents": 150}
    Job.objects.update(version=1, payload=json.dumps({"args": [], "kwargs": old}))

    assert dry_run(Job.objects.get()) is None

    defaults = {"at": NOON, "speed": Speed.FAST, "wait": timedelta(minutes=1)}
    assert received == [old, {"order": ID, "amount": Decimal("1.5"), **defaults}]
    assert run_jobs()[0].return_value == Decimal(3)


def test_stored_text_that_does_not_fit_is_a_dead_letter_and_can_be_edited():
    bill.enqueue(ID, PRICE)
    Job.objects.update(payload=Job.objects.get().payload.replace("19.90", "19,90"))
    run_jobs()
    assert DeadLetter.objects.get().category == "invalid_input"

    draft = Draft.of(Job.objects.get())
    with pytest.raises(BadEdit, match="Invalid decimal"):
        draft.edited({"amount": "19;90"})
    payload, _, tags = draft.edited({"amount": "19.90"}).stored()
    assert (json.loads(payload)["args"], tags) == ([str(ID), "19.90"], ["amount:19.90"])


def test_a_receiver_and_a_refreshed_result_get_the_hinted_result():
    def receiver(task_result, **kwargs):
        heard.append(task_result.return_value)

    heard, result = [], bill.enqueue(ID, PRICE)
    signals.task_finished.connect(receiver)
    try:
        run_jobs()
    finally:
        signals.task_finished.disconnect(receiver)
    result.refresh()
    assert heard == [result.return_value] == [Decimal("39.80")]
    assert bill.get_result(result.id).task == bill == deepcopy(result).task


@task
def mistaken() -> date:
    return {"price": PRICE}


def test_a_result_that_does_not_fit_its_hint_stays_json():
    mistaken.enqueue()
    assert run_jobs()[0].return_value == {"price": "19.90"}


def test_a_checkpoint_has_no_hint_so_it_takes_only_json():
    with pytest.raises(TypeError, match="The checkpoint: Unsupported type"):
        current_job().save_checkpoint(PRICE)


def test_a_direct_call_converts_text_and_leaves_values_and_results_alone(hinted):
    line, declared = Line(PRICE), hinted(Line)
    assert declared.call(line) is line
    assert async_to_sync(declared.acall)({"price": "19.90"}) == line


def test_the_dummy_backend_keeps_the_task_and_json(use_backend):
    use_backend("dummy.DummyBackend")
    bill.using(priority=1).enqueue(ID, amount=PRICE)
    (result,) = bill.get_backend().results
    assert (result.args, result.kwargs) == ([str(ID)], {"amount": "19.90"})
    assert result.task == bill.using(priority=1)


@pytest.mark.skipif(not hasattr(bill, "_reconstruct"), reason="This Django cannot pickle tasks.")
def test_a_result_can_be_pickled():
    bill.enqueue(ID, PRICE)
    (result,) = run_jobs()
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.django_db(transaction=True)
def test_a_message_of_a_stream_arrives_as_hinted_too(hinted):
    consume(hinted(Line), b'{"value": {"price": "19.90"}}', source="bills", offset=1)
    assert received == [Line(PRICE)]
