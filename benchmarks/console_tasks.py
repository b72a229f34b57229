"""A task with a long argument, for the console's benchmark to edit."""

from django_deadletter import task


@task
def send_to(ids: list[int]) -> None: ...
