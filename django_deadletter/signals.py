"""Both are sent by a worker's maintenance, at least once and after the commit."""

from django.dispatch import Signal

__all__ = ["alert_raised", "job_dead"]

# With `alert`.
alert_raised = Signal()
# With `dead_letter` and `attempt`.
job_dead = Signal()
