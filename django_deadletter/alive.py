"""
The liveness probe: `python -m django_deadletter.alive PATH [SECONDS]`.

It exits with 0 if `runworker --alive-file PATH` has touched that file recently. It imports nothing
of Django and ignores the database, because restarting the worker would not mend an outage.
"""

import os
import sys
import time

# The supervisor touches the file about once a second. The margin allows for a busy machine.
MAX_AGE = 30.0
_USAGE = "usage: python -m django_deadletter.alive PATH [SECONDS]"


def main(arguments: list[str]) -> str | None:
    """Return what is wrong, or None if the worker is alive."""
    if len(arguments) not in (1, 2) or arguments[0].startswith("-"):
        return _USAGE
    path, *given = arguments
    if given and not given[0].replace(".", "", 1).isdecimal():
        return _USAGE
    try:
        age = time.time() - os.stat(path).st_mtime
    except OSError as error:
        return f"No worker is running: {error}"
    if age > (float(given[0]) if given else MAX_AGE):
        return f"The worker has not looped for {age:.0f} s."
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
