"""The database connections of a worker's processes: their set-up, failures and clean-up."""

from .cleanup import Keeper
from .lifecycle import cut, cut_if_silent, discard, prepare_to_fork

__all__ = ["Keeper", "cut", "cut_if_silent", "discard", "prepare_to_fork"]
