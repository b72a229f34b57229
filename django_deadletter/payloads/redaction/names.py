"""Which names look secret. Names are compared by words, so `monkey` is no key."""

import re
from collections.abc import Callable
from functools import lru_cache

from ...core.conf import cached_until_settings_change, config

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_WORD = re.compile(r"[^\W\d_]+|\d+")

# Both are matched against lower-case words joined by underscores.
_SECRET = re.compile(
    r"""
    # These count anywhere in a name.
      (?:pass_?(?:word|wd|phrase|code)|secret|credential|authori[sz]ation|cookie)s?(?:_|$)
    | (?:^|_)(?:
          cvv|cvc|ssn|iban|creds|mnemonic|sessionid|jsessionid|phpsessid
        | (?:api|private|priv|secret|access|auth|signing|encryption|master|license|licence|ssh
            |session|app|application|client|consumer|account|subscription|service|shared|hmac
            |aes|fernet|jwt|webhook|stripe|openai|anthropic|sendgrid|mailgun)_?keys?
        | (?:card|cc|account|social_security)_?(?:number|num|no)s?
        | (?:security|verification|recovery|backup|reset|auth|access|otp|mfa|fa|pin)_?codes?
    )(?:_|$)
    # These count only at the end, because a `token_bucket` is no token.
    | (?:
          token
        | (?:^|(?:access|refresh|auth|api|card|device|push)_?)tokens
        | (?:^|(?:db|database|user|admin|smtp|mail|email|ftp|redis|proxy)_?)(?:pass|pw)
        | (?:^|_)(?:auth|pwd|pin|otp|totp|jwt|bearer|signature|sig|credit_?card)
    )(?:_(?:value|string|str|text|data|hash|header|key|b|base|v|sha))?$
    """,
    re.VERBOSE,
)
_ABOUT_A_SECRET = re.compile(
    r"""
      ^(?:is|has|use|max|min|num)_
    | _(?:ids?|names?|args|type|count|length|field|file|path|at|age|ttl|timeout|expiry|expires
        |expired|required|enabled|changed|reset|failed|status|policy|error|exception)$
    """,
    re.VERBOSE,
)
# Real names are short, and the cache must not keep a huge key alive.
_LONGEST = 200


def is_secret_name(name: str) -> bool:
    return _name_matcher()(name[-_LONGEST:])


def _words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL_CASE_BOUNDARY.sub("_", name).lower())


@cached_until_settings_change
def _name_matcher() -> Callable[[str], bool]:
    added = [words for name in config().SECRET_NAMES if (words := _words(name))]
    runs = [f"_{joint.join(words)}_" for words in added for joint in ("_", "")]

    @lru_cache(maxsize=4096)
    def matches(name: str) -> bool:
        words = _words(name)
        if any(run in f"_{'_'.join(words)}_" for run in runs):
            return True
        plain = "_".join(word for word in words if not word.isdigit())
        return bool(_SECRET.search(plain)) and not _ABOUT_A_SECRET.search(plain)

    return matches
