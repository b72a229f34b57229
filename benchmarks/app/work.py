"""What a job does. It is the same function on every queue."""

import time

from ..peers import INSERTING, SLEEP
from ..support import marks
from .models import Row


def perform(kind: str, number: int) -> None:
    marks.write(number)
    if kind in INSERTING:
        Row.objects.create(number=number)
    elif kind == "sleep":
        time.sleep(SLEEP)
    elif kind == "fail":
        from django_deadletter.errors import InvalidInput

        raise InvalidInput(f"Order {number} has no address.")
    elif kind == "hang":
        time.sleep(3600)


def step(number: int, index: int) -> dict[str, int]:
    """The first or the second of a protected job's two effects or steps."""
    marks.write(2 * number + index, "STEPS")
    return {"id": number}
