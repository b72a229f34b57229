"""Replays: their preview and start, dry run, pace, canary, progress and controls."""
