"""Settling an effect in doubt, and correcting what was settled."""
