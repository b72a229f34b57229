"""The job, for procrastinate."""

from procrastinate.contrib.django import app

from . import work

in_thread = app.task(name="in_thread")(work.perform)


@app.task(name="in_loop")
async def in_loop(kind: str, number: int) -> None:
    """A job that does not block is spared the trip to a thread."""
    work.perform(kind, number)


TASKS = {"noop": in_loop, "insert": in_thread, "sleep": in_thread}
