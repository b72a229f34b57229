"""The signals that a worker's maintenance sends, at least once and after the commit."""

from django.dispatch import Signal

__all__ = ["alert_raised", "job_dead"]

# Receivers get `alert`.
alert_raised = Signal()
# Receivers get `dead_letter` and `attempt`.
job_dead = Signal()
