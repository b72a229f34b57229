"""The one redactor: everything that a person sees of a job goes through it."""

from .names import is_secret_name
from .redactor import Redactor
from .spans import MASK

__all__ = ["MASK", "Redactor", "is_secret_name"]
