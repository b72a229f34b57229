"""Text from users and their errors, made safe to store and to log."""

import json
import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_GAP = "\n[… cut …]\n"


def storable(text: str, limit: int) -> str:
    """Return text that any database accepts, cut in the middle to at most `limit` bytes."""
    data = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    if len(data) > limit:
        keep = max(1, (limit - len(_GAP.encode())) // 2)
        data = data[:keep] + _GAP.encode() + data[-keep:]
    return data.decode(errors="ignore")


def one_line(text: str, limit: int = 200) -> str:
    """Return a short line that cannot forge a log record or move a terminal's cursor."""
    line = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text[: limit + 1])
    line = line.encode(errors="backslashreplace").decode()
    return line if len(line) <= limit else line[: limit - 1] + "…"


def as_json(value: object, indent: int | None = None) -> str:
    """Return JSON for people to read."""
    # An argument may hold half a surrogate pair, which no page can encode.
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()
