"""Secrets that are known by their shape.

To stay linear, an open-ended repeat either ends its pattern, so that the match succeeds and the
scan moves past it, or cannot run over the next place where the pattern could start.
"""

import re
from collections.abc import Iterator

from ...core.conf import config
from .spans import MASK, Span

# Each branch starts with a literal, which lets the engine skip most positions. The look-behinds
# keep `task-...` from being an `sk-` key.
_KEYS = re.compile(
    r"""
      sk_(?<![a-z]{2}sk_)(?:live|test)_\w{6,} | rk_(?<![a-z]{2}rk_)(?:live|test)_\w{6,}  # Stripe
    | whsec_[\w+/=]{10,}
    | sk-(?<![a-z]{2}sk-)[\w-]{20,}                           # OpenAI, Anthropic
    | A[KS]IA[A-Z0-9]{16}                                     # AWS
    | gh[pousr]_[A-Za-z0-9]{20,} | github_pat_\w{20,}
    | gl(?:pat|ptt|dt|rt|cbt|oas)-[\w-]{20,}(?:\.\w+)*        # GitLab
    | xox[a-z][.-][\w.-]{10,} | xapp-\d-[\w-]{10,}            # Slack
    | AIza[\w-]{30,} | ya29\.[\w.-]{20,} | GOCSPX-[\w-]{20,}  # Google
    | SG\.[\w-]{16,64}\.[\w-]{16,}                            # SendGrid
    | SK[0-9a-f]{32}                                          # Twilio
    | shp(?:at|ca|pa|ss)_[0-9a-f]{32}                         # Shopify
    | dop_v1_[0-9a-f]{64}                                     # DigitalOcean
    | hvs\.[\w-]{24,}                                         # Vault
    | hf_[A-Za-z0-9]{30,} | npm_[A-Za-z0-9]{30,} | pypi-AgE[\w-]{30,}
    | pbkdf2_sha\d{1,3}\$[\w$+/=]{20,} | argon2\$argon2[\w$+/=,]{20,}  # Django's password hashes
    # A JWT or a signed cookie, even when cut short.
    | eyJ(?<![A-Za-z]{2}eyJ)[\w-]{10,}(?:(?:\.\.?|:)[\w-]+)*
    # A key that has lost its last line ends at the first bracket.
    | -----BEGIN[ A-Z0-9]{1,30}PRIVATE\ KEY[ A-Z]{0,6}-----
      (?:[^-()<>{}\[\]]+|-(?!----))*(?:-----END[ A-Z0-9]{1,50}-----)?
    """,
    re.VERBOSE | re.ASCII,
)
_SCHEMES = re.compile(
    r"""
    (?: B(?:earer|EARER)(?:\ ++|%20)(?!(?i:tokens?|auth[a-z]*+|header|scheme|realm|error)[\s.,=])
      | bearer\ ++(?![a-z]++\b)
      | Basic\ ++(?![A-Z]?[a-z]++\b|[A-Z]++\b)(?=[A-Za-z0-9+/=]{8})
      | basic\ ++(?![A-Z]?[a-z]++\b|[A-Z]++\b)(?=[A-Za-z0-9+/=]{8})
      | Token\ ++(?=[0-9a-f]{32})
    )(?P<secret>[\w~+/=|%-]{3,}(?:[.:][\w~+/=|%-]+)*)
    """,
    re.VERBOSE,
)
_USERINFO = re.compile(
    r"""
    ://(?P<secret>
        [^\s/:@?\#"\[]*+
        # People paste passwords unescaped, so only a port tells `a:b/c@d` from a path.
        (?::(?!\d++[/?,'"])(?>(?:[^\s@:"]++|:(?!//))*))?
        (?:@[^\s/@?"',]*+(?=@))*
    )@
    """,
    re.VERBOSE,
)
_WEBHOOKS = re.compile(
    r"""
    \.(?: slack\.com/(?:services|workflows|triggers)/ | office\.com/webhook(?:b2)?/
        | zapier\.com/hooks/ | telegram\.org/(?:file/)?bot
        | com/api/(?:v\d\d?/)?webhooks/(?=\d{15})  # Discord
    )(?P<secret>[\w/:@%-]+)
    """,
    re.VERBOSE,
)
# urllib3 reports a path without its host.
_SLACK_PATH = re.compile(r"/services/(?P<secret>T[A-Z0-9]{2,20}/B[A-Z0-9]{2,20}/\w+)")

# It uses a look-ahead, because a number before a card must not use up its first digits.
_CARD = re.compile(
    r"""
    [2-6](?<!\d.)(?<!\d\..)
    (?=(\d{13,18}|\d{3}[ -]\d{6}[ -]\d{4,5}|\d{3}(?:[ -]\d{4}){3})([ -]\d{3})?(?!\d))
    """,
    re.VERBOSE | re.ASCII,
)
# Prefix and length together rule out timestamps and most ids; one in ten passes Luhn's check.
_ISSUED = re.compile(
    r"(?:4\d|5[0-8]|2[2-7]|3[0568]|6\d)\d{14}|3[47]\d{13}|3[068]\d{12}|62\d{15,17}|4\d{18}"
)

# This is an at sign, but not the one before a version as in `python@3.12`.
_AT = re.compile(r"@(?!\d[\d.]*+(?![A-Za-z-]))|%40|%2540")
# This reads backwards from the at sign. It accepts `%2B`, and stops at other escapes and at `b'`.
_MAILBOX = re.compile(r"(?:[Bb]2%|(?![0-9A-F]{2}%)[\w.+-]|'(?=\w)(?![bfr]\b))*")

_IN_URLS = (_USERINFO, _WEBHOOKS, _SLACK_PATH)
# This table keeps only word lengths. `_KEYS` is slow, and needs a long word or a PEM's dashes.
_WORDS = bytes(byte if byte in b" \n" else ord("x") for byte in range(256))
_LONG_WORD = b"x" * 13
_SHORT_WORD = re.compile(r"[\w.-]{0,12}", re.ASCII)


def is_short_word(text: str) -> bool:
    """Whether text is one word that is too short for any shape, such as "daily" or "en_GB"."""
    return bool(_SHORT_WORD.fullmatch(text)) and not config().SECRET_PATTERNS


def is_in(text: str) -> bool:
    """Whether `find` would find anything. This is several times as quick for ordinary text."""
    may_have_key = "-----" in text or _LONG_WORD in text.encode(errors="replace").translate(_WORDS)
    if may_have_key and _KEYS.search(text):
        return True
    for pattern in (_SCHEMES, _CARD, *(_IN_URLS if "/" in text else ()), *config().SECRET_PATTERNS):
        if pattern.search(text):
            return any(find(text))
    return False


def find(text: str) -> Iterator[Span]:
    for pattern in (_KEYS, _SCHEMES, *_IN_URLS, *config().SECRET_PATTERNS):
        for match in pattern.finditer(text):
            start, end = match.span("secret" if match.groupdict().get("secret") is not None else 0)
            if start < end:
                yield start, end, MASK
    yield from cards(text)


def cards(text: str) -> Iterator[Span]:
    """Yield the part of each card number to mask, which is all but the last four digits."""
    for match in _CARD.finditer(text):
        for end in (match.end(1), match.end(2)):
            digits = text[match.start() : max(end, 0)].replace(" ", "").replace("-", "")
            if _ISSUED.fullmatch(digits) and _luhn(digits):
                yield match.start(), end - 4, "*" * 12
                break


def _luhn(digits: str) -> bool:
    doubled = digits[-2::-2].translate(str.maketrans("0123456789", "0246813579"))
    return sum(map(int, digits[::-2] + doubled)) % 10 == 0


def addresses(text: str) -> Iterator[Span]:
    """
    Yield the part of each email address to mask.

    Anything before an at sign counts, because the addresses that make jobs fail are malformed.
    """
    done = 0
    for at in _AT.finditer(text):
        match = _MAILBOX.match(text[done : at.start()][::-1])
        if match and (mailbox := match[0].rstrip(".+-")):
            yield at.start() - len(mailbox) + 1, at.start(), "***"
        done = at.end()
