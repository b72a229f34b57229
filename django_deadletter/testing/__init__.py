"""Helpers for a project's own tests. They need no worker, and work inside a `TestCase`."""

from .replay_safety import assert_replay_safe
from .running import assert_enqueued, assert_not_enqueued, run_jobs

__all__ = ["assert_enqueued", "assert_not_enqueued", "assert_replay_safe", "run_jobs"]
