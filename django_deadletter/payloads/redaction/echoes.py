"""
Finding echoes: places where a text repeats a known secret, whole or in part, plain or encoded.

A secret is looked for as short overlapping pieces. That finds one that a repr has cut short or that
overlaps another, and it makes the search a set look-up however many secrets there are.
"""

import html
import json
import re
from base64 import b64encode
from collections.abc import Collection, Iterator
from functools import cached_property
from urllib.parse import quote, quote_plus

from .spans import MASK, Span

# The length of a piece is that of the shortest end that reprlib keeps.
# Shorter pieces would match ordinary words.
_PIECE = 12
# Past this many pieces they overlap less, and in a huge secret they are larger too.
_MOST_PIECES = 200_000
_LARGE_PIECE = 256
# Up to this many pieces, a search for each is faster than a look-up at each position.
_FEW_PIECES = 500

_PLAIN = re.compile(r"[\w.~-]*", re.ASCII)
_ESCAPE = re.compile(r"(?:\\[nrt]|%[0-9A-F]{2})\Z")
_ELLIPSIS = re.compile(r"\.{3,}|…|\*{3,}")
# Beside an ellipsis, even these few characters are recognisably an end of a secret.
_END_SIZES = range(_PIECE - 1, 4, -1)


class Echoes:
    """A search for the echoes of some secrets."""

    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = secrets
        # A repr shows the ends of a long secret, so they are searched for in full detail.
        ends = [
            end
            for secret in secrets
            if len(secret) > 16 * _LARGE_PIECE
            for end in (secret[:_LARGE_PIECE], secret[-_LARGE_PIECE:])
        ]
        forms = {form for secret in (*secrets, *ends) for form in _forms(secret)}
        share = _MOST_PIECES // (len(forms) + 1) + 1
        self._pieces = {piece for form in forms for piece in _pieces(form, share) if piece.strip()}
        self._sizes = set(map(len, self._pieces))

    def find(self, text: str) -> Iterator[Span]:
        for start, end in self._occurrences(text):
            if not _is_common(text[start:end]) or _stands_alone(text, start, end):
                yield start, end, MASK
        if "..." in text or "…" in text or "***" in text:
            yield from self._ends_beside_ellipses(text)

    def _occurrences(self, text: str) -> Iterator[tuple[int, int]]:
        pieces = self._pieces
        if len(pieces) > min(_FEW_PIECES, 4 * len(text)):
            for size in self._sizes:
                for start in range(len(text) - size + 1):
                    if text[start : start + size] in pieces:
                        yield start, start + size
            return
        for piece in filter(text.__contains__, pieces):
            start = -1
            while (start := text.find(piece, start + 1)) >= 0:
                yield start, start + len(piece)

    def _ends_beside_ellipses(self, text: str) -> Iterator[Span]:
        heads, tails = self._ends
        for match in _ELLIPSIS.finditer(text):
            start, end = match.span()
            for size in _END_SIZES:
                if start >= size and text[start - size : start] in heads:
                    yield start - size, start, MASK
                if (tail := text[end : end + size]) in tails:
                    yield end, end + len(tail), MASK

    @cached_property
    def _ends(self) -> tuple[set[str], set[str]]:
        cuts = [(text, size) for text in self._secrets for size in _END_SIZES if size < len(text)]
        return {text[:size] for text, size in cuts}, {text[-size:] for text, size in cuts}


def _forms(secret: str) -> set[str]:
    """Return a secret as it may appear in text: plain, escaped, URL-quoted and in base64."""
    forms = {secret, secret.strip()}
    data = secret.encode(errors="surrogatepass")
    if not _PLAIN.fullmatch(secret):
        forms |= _escaped(secret)
        if len(secret) <= _LARGE_PIECE:
            # The repr of a JSON body escapes the secret twice.
            forms |= {again for form in forms for again in _escaped(form)}
        if len(secret) <= _MOST_PIECES:
            forms |= {quote(data), quote(data, safe=""), quote_plus(data), html.escape(secret)}
    encoded = [whole := b64encode(data).decode(), whole.rstrip("=")]
    if len(data) >= 6:
        # Inside longer base64 it starts at any of three offsets, and shares its outer characters.
        encoded += [b64encode(data[n : len(data) - (len(data) - n) % 3]).decode() for n in range(3)]
    return forms.union(encoded, (form.replace("+", "-").replace("/", "_") for form in encoded))


def _escaped(text: str) -> set[str]:
    return {
        repr(text)[1:-1],
        # Beside a double quote, repr escapes the single ones.
        repr(text + '"')[1:-2],
        ascii(text)[1:-1],
        repr(text.encode(errors="surrogatepass"))[2:-1],
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
    }


def _pieces(form: str, share: int) -> list[str]:
    """Cut one form of a secret into overlapping pieces, about `share` of them at most."""
    step = len(form) // share + 1
    size = _LARGE_PIECE if step > 4 * _PIECE and len(form) > 16 * _LARGE_PIECE else _PIECE
    starts = range(0, len(form) - size, min(step, size))
    return [form[start : start + size] for start in starts] + [form[-size:]]


def _is_common(piece: str) -> bool:
    """Whether a piece is so short that it turns up by chance in other words and numbers."""
    return len(piece) < 4 or (len(piece) < 6 and (piece.isdigit() or piece.isalpha()))


def _stands_alone(text: str, start: int, end: int) -> bool:
    # A traceback's line number is no echo, and masking it would tell a reader the secret.
    if text[end : end + 1].isalnum() or text.endswith('", line ', 0, start):
        return False
    before = text[max(start - 3, 0) : start]
    return not before[-1:].isalnum() or bool(_ESCAPE.search(before))
