"""Stands in for a native PDF library, which takes its process down on a damaged document."""

import os
import signal


def stamp(document: str, text: str) -> str:
    if not document.startswith("%PDF"):
        # As abrupt as a segmentation fault, but it leaves no core file.
        os.kill(os.getpid(), signal.SIGKILL)
    return f"{document} [{text}]"
