"""Decisions about so many dead letters that the workers carry them out, a batch at a time."""
