"""Advice on what to do next about a dead letter, a job or a hold, in a sentence or two."""

from .holds import for_holds, for_replay, for_resuming
from .jobs import for_job, for_jobs
from .letters import differences, for_letter, lacks_result, later_jobs, why_it_gave_up

__all__ = [
    "differences",
    "for_holds",
    "for_job",
    "for_jobs",
    "for_letter",
    "for_replay",
    "for_resuming",
    "lacks_result",
    "later_jobs",
    "why_it_gave_up",
]
