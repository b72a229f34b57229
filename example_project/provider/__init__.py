"""A stand-in mail and payment provider. It needs only the standard library."""

from .server import Provider
from .service import API_KEY

__all__ = ["API_KEY", "Provider"]
