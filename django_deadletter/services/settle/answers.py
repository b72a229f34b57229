"""Forwards to `effects_in_doubt`."""

from .effects_in_doubt import settle

__all__ = ["settle"]
