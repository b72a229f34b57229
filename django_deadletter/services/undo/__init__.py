"""Undo what a dead job has done, and close its dead letter."""
