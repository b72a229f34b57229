"""Forwards to `effects_in_doubt`."""

from .effects_in_doubt import evidence, preview

__all__ = ["evidence", "preview"]
