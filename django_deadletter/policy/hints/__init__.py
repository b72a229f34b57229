"""Type hints, which check a task's arguments and convert them from JSON."""
