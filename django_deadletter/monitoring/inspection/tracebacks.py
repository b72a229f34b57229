"""Splits a stored traceback into the project's frames, libraries' frames and other text."""

import re
from typing import NamedTuple

# A frame's place and its source lines. An exception group puts "|" before each.
_FRAME = re.compile(r'^([ |]*)File "([^"\n]*)", line \d+.*\n?(?:\1  .*\n?)*', re.MULTILINE)
# A library is known by the form of its path, because the worker may be on another machine.
_LIBRARY = re.compile(r"^<|/(?:site|dist)-packages/|/lib(?:64)?/python\d|/django_deadletter/")


class Part(NamedTuple):
    text: str
    # "own" or "library" for a frame, and "text" for what is between frames.
    kind: str


def parts(traceback: str, task: str) -> list[Part]:
    # A project may itself be installed as a package.
    installed = f"-packages/{task.partition('.')[0]}/"
    found, end = [], 0
    for frame in _FRAME.finditer(traceback):
        is_own = installed in frame[2] or not _LIBRARY.search(frame[2])
        found.append(Part(traceback[end : frame.start()], "text"))
        found.append(Part(frame[0], "own" if is_own else "library"))
        end = frame.end()
    return [part for part in [*found, Part(traceback[end:], "text")] if part.text]


def place(traceback: str, task: str) -> str:
    """Return where the project's own code last was, as "charge (gateway.py)", or ""."""
    own = [part.text for part in parts(traceback, task) if part.kind == "own"]
    found = own and re.search(r'([^"/]*)", line \d+, in (\S+)', own[-1])
    return f"{found[2]} ({found[1]})" if found else ""
