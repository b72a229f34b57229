"""Forwards to the modules that hold these names."""

from .dismissing import dismiss
from .dismissing import preview as preview_dismissal
from .exceptions import Refused
from .replay.starting import preview as preview_replay
from .replay.starting import replay

__all__ = ["Refused", "dismiss", "preview_dismissal", "preview_replay", "replay"]
