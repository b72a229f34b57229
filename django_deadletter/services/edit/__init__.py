"""Editing a dead letter's arguments."""
