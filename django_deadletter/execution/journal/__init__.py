"""
An attempt's journal: its effects, steps and waits, each of which is an entry with a name.

A handler that runs again starts at its top, and gets each finished entry's stored value back.
`entries` finds entries and says whether a new one may begin. The other modules add the kinds.
"""

from .effects import Effects
from .entries import Suspended
from .waits import Waits

__all__ = ["Journal", "Suspended"]


class Journal(Effects, Waits):
    """
    Runs the entries of one attempt, and records them.

    It is a context manager around the handler, whose threads may all call it.
    """
