"""The masking of secrets in everything that a person sees of a job."""

from .names import is_secret_name
from .redactor import Redactor
from .spans import MASK

__all__ = ["MASK", "Redactor", "is_secret_name"]
