"""
Decide for each dead letter whether it may be replayed, undone, closed, reopened or settled.

The number of queries does not grow with the number of dead letters.
"""

from .actions import for_dismissal, for_reopening, for_replay, for_settle, for_undo
from .blocks import unanswered_renames
from .verdict import CHOICES, UNBLOCKED, Cause, Letters, Revisions, Verdict

__all__ = [
    "CHOICES",
    "UNBLOCKED",
    "Cause",
    "Letters",
    "Revisions",
    "Verdict",
    "for_dismissal",
    "for_reopening",
    "for_replay",
    "for_settle",
    "for_undo",
    "unanswered_renames",
]
