"""Spans of text to mask. All rules mark the same text, so none can hide a secret from another."""

import re
from collections.abc import Iterable

MASK = "[redacted]"
CUT = " [...cut...] "

# Start, end, and what stands in for that stretch.
Span = tuple[int, int, str]

_MARKERS = re.compile(f"{re.escape(MASK)}|{re.escape(CUT)}")


def replace(text: str, spans: Iterable[Span]) -> str:
    """Replace the spans, joining those that touch."""
    if not (spans := list(spans)):
        return text
    # An earlier marker absorbs whatever is found inside it.
    spans += [(*match.span(), match[0]) for match in _MARKERS.finditer(text)]
    parts: list[str] = []
    done = 0
    for start, end, marker in sorted(spans):
        if not parts or start > done:
            parts += text[done:start], marker
        elif marker != parts[-1]:
            parts[-1] = CUT if CUT in (marker, parts[-1]) else MASK
        done = max(done, end)
    return "".join(parts) + text[done:]
