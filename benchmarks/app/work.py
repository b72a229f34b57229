"""What a job does. It is the same function on every queue."""

import time

from ..support import marks
from .models import Row


def perform(kind: str, number: int) -> None:
    marks.write(number)
    if kind == "insert":
        Row.objects.create(number=number)
    elif kind == "hang":
        time.sleep(3600)
