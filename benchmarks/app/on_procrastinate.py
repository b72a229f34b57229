"""The job, for procrastinate."""

from procrastinate.contrib.django import app

from . import work

# A coroutine would be slower: its Django integration makes two trips to a thread around each.
perform = app.task(name="perform")(work.perform)
