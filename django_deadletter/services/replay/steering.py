"""Forwards to `controls`."""

from .controls import apply as steer

__all__ = ["steer"]
