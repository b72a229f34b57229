"""The file that the supervisor keeps touching, so that a liveness probe can check its age."""

from contextlib import suppress
from pathlib import Path

# An idle supervisor loops once a second, and should touch the file each time.
_INTERVAL = 0.5


class AliveFile:
    def __init__(self, path: str | None) -> None:
        self._path = Path(path) if path else None
        self._due = 0.0

    def touch(self, now: float) -> None:
        if self._path and now >= self._due:
            self._due = now + _INTERVAL
            with suppress(OSError):  # The probe reports the stale file, and the jobs go on.
                self._path.touch()

    def close(self) -> None:
        # Only an empty file is deleted, in case the flag named a file that has another use.
        with suppress(OSError):
            if self._path and self._path.is_file() and not self._path.stat().st_size:
                self._path.unlink()
