"""
Every kind of alert, with the detector that finds it in the database.

Maintenance runs every detector, and every channel takes every kind. A detector must only read while
nothing is wrong. An alert must hold no argument, no key that is made from arguments, and no error's
text. CONTRIBUTING.md has the steps to add a kind.
"""

from . import failures, holds, outages, replays, server, workers
from .base import DETECTORS, Detector

# isort: split
# This one runs last, so that one pass also reports what it has just held back.
from . import floods

__all__ = [
    "DETECTORS",
    "Detector",
    "failures",
    "floods",
    "holds",
    "outages",
    "replays",
    "server",
    "workers",
]
