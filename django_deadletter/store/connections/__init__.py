"""The database connections of a worker's processes: their set-up, failures and clean-up."""

from .cleanup import ConnectionCleaner
from .lifecycle import cut, cut_if_silent, discard, prepare_to_fork

__all__ = ["ConnectionCleaner", "cut", "cut_if_silent", "discard", "prepare_to_fork"]
