"""Values that follow a secret-looking name in free text."""

import re
from collections.abc import Iterator

from .names import is_secret_name
from .spans import MASK, Span

_PAIR = re.compile(
    r"""
    (?<![\w-])(?P<name>[\w-]++(?:[ .](?i:key|number|code)\b)?)
    (?: \\{0,7}+["']?+[)\]]?+[ \t]*+(?P<sign>=>|={1,3}|:=?|%3[Dd])[ \t]*+
      | \\?["'],\ ?(?=b?\\?["'])      # ("name", "value") and ["--name", "value"]
      | (?P<tag>>)(?=[^<>]++</)
    )
    | --(?<![\w-]--)(?P<option>[\w-]++)\ (?![-=:])
    """,
    re.VERBOSE,
)
# The names that `_PAIR` can match, in reversed text. Starting at the sign is many times as quick.
_NAME_BEFORE_SIGN = re.compile(
    r"""
    [=:>%,](?:(?<!,)|(?=["']))[ \t]*+[)\]]?+["']?+\\*+
    ((?:(?i:yek|rebmun|edoc)[ .](?=[\w-]))?[\w-]++)
    """,
    re.VERBOSE,
)
_OPTION = re.compile(r"--([\w-]++)")
_QUOTED = re.compile(
    r"""
    [bfru]{0,2}(?P<quote>"{3}|'{3}|\\{0,7}["'])
    (?P<value>(?:(?!(?P=quote))(?:[^\\\n"']++|\\{3}["']|\\.|["']))*)
    """,
    re.VERBOSE,
)
# Punctuation belongs to the value, unless it comes last or another pair follows.
_BARE = re.compile(
    r"""(?:[^\s&;,)\]}>"'\\]++|(?!\\[rn])[&;,)\]}>"'\\]++(?!\s|\Z|[\w.\[\]-]{1,64}+\\?["']?[=:]))*"""
)
_LINE = re.compile(r"(?:[^\r\n\\]++|\\(?![rn]))*")
_ELEMENT = re.compile(r"[^<]*")
_NOTHING = re.compile(r"(?:None|null|[Tt]rue|[Ff]alse)(?![^\s,;&)\]}])")
_STRING = r""""(?:[^"\\\n]++|\\.)*"?|'(?:[^'\\\n]++|\\.)*'?"""
_NESTING = re.compile(rf"{_STRING}|(?P<open>[(\[{{])|(?P<close>[)\]}}])|(?P<end>\n(?![\s)\]}}]))")
_HEADER = re.compile(r"(?i:authorization|cookie)$")
_EXCEPTION = re.compile(r"(?:Invalid|Bad|Expired|Missing|No|Wrong)[A-Z]")

# A traceback's frame: its source lines, and the exception's type if this frame is the last.
_FRAME = re.compile(
    r"""^([ |]*)\ \ File\ "[^"\n]*+",\ line\ \d.*\n
    (?P<code>(?:\1\ {4}.*\n?)*(?:\1[\w.<>]+:)?)""",
    re.VERBOSE | re.MULTILINE,
)
_NOT_CODE = re.compile(rf"{_STRING}|#.*")
_LITERAL = re.compile(r"""[(\[{]?(?:[bfru]{0,2}["']|\d)""")


def is_in(text: str) -> bool:
    """Whether `find` would find anything. This is quick for text with no secret-looking name."""
    for name in _NAME_BEFORE_SIGN.findall(text[::-1]):
        if name == "yek" or is_secret_name(name[::-1]):
            return any(find(text))
    return "--" in text and any(map(is_secret_name, _OPTION.findall(text))) and any(find(text))


def find(text: str) -> Iterator[Span]:
    position = 0
    code = None
    while pair := _PAIR.search(text, position):
        position = pair.end()
        if not _is_secret(pair) or _NOTHING.match(text, position):
            continue
        code = code or _code(text)
        # In source code, `token=card_token` names a variable and gives nothing away.
        if pair["sign"] and code[pair.start("sign")]:
            names_a_type = pair["sign"] == ":" and text[pair.end("name")] == ":"
            if names_a_type or not _LITERAL.match(text, position):
                continue
        if quoted := _QUOTED.match(text, position):
            start, end = quoted.span("value")
            # If this quote was never closed, what ended it opens the next pair's value.
            position = max(start, end - 64)
        else:
            start, end = position, _unquoted_end(pair)
            position = end
        if start < end:
            yield start, end, MASK


def _before(pair: re.Match[str]) -> str:
    return pair.string[max(pair.start() - 32, 0) : pair.start()]


def _is_secret(pair: re.Match[str]) -> bool:
    name = pair["name"] or pair["option"]
    if not is_secret_name(name):
        return name == "key" and _before(pair).endswith(("?", "&"))
    if pair["sign"] == ":":
        # A host and its port are no such pair, and nor are an exception and its message.
        return not (_before(pair).endswith(("//", "@")) or _EXCEPTION.match(name))
    if pair["sign"] or pair["tag"] or pair[0].startswith("--"):
        return True
    return _before(pair).endswith(("('", '("', "(b'", '[["', '], ["'))


def _unquoted_end(pair: re.Match[str]) -> int:
    text, start = pair.string, pair.end()
    before = _before(pair)
    starts_line = before.rstrip(" \t")[-1:] in ("", "\n") and pair[0].endswith(": ")
    is_header = _HEADER.search(pair["name"] or "") and not before.endswith(("?", "&"))
    if pair["tag"]:
        pattern = _ELEMENT
    elif text.startswith(("(", "[", "{"), start):
        pattern, start = _BARE, _closed_at(text, start)
    elif starts_line or is_header:
        pattern = _LINE
    else:
        pattern = _BARE
    match = pattern.match(text, start)
    return match.end() if match else start


def _closed_at(text: str, start: int) -> int:
    """Return where the bracket at `start` is closed, or else where its indented lines end."""
    depth = 0
    for token in _NESTING.finditer(text, start):
        if token["end"]:
            return token.start()
        depth += bool(token["open"]) - bool(token["close"])
        if not depth:
            return token.end()
    return len(text)


def _code(text: str) -> bytearray:
    """Return a flag for each character: is it a traceback's code, outside strings and comments?"""
    code = bytearray(len(text))
    for frame in _FRAME.finditer(text):
        start, end = frame.span("code")
        code[start:end] = b"\1" * (end - start)
        for other in _NOT_CODE.finditer(text, start, end):
            code[other.start() : other.end()] = bytes(len(other[0]))
    return code
