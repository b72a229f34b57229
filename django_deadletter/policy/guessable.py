"""
Noticing a key, a tag or a name that is made from a secret which can be guessed.

Digests are not salted, so that they survive a change of SECRET_KEY. Whoever reads the database can
therefore try every PIN against one.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..payloads.redaction import Redactor, shapes, storage
from ..payloads.redaction.redactor import leaves
from .keys import compute, tags
from .options import Rule

# A shorter secret can be found by trying every value against a digest.
_UNGUESSABLE_LENGTH = 16
# A shorter secret is often in a text by chance, as an id or a counter.
_DISTINCT_LENGTH = 6
# This message continues a sentence whose subject is the key or the name.
PROBLEM = (
    f"is made from a secret that can be guessed (under {_UNGUESSABLE_LENGTH} characters, or a card "
    "number), so whoever reads the database could find the secret even after it is erased. "
    "Make it from an id instead."
)


def is_in_key(rule: Rule, arguments: Mapping[str, Any], secret_args: Collection[str]) -> bool:
    """
    Whether a key's digest would let a reader test guesses of a declared secret.

    The key is made again with other secrets, because a function may hash a secret or ignore it.
    """
    weak, strong = _by_strength(map(arguments.get, secret_args))
    if not weak:
        return False
    key = compute(rule, arguments)

    def changes_with(secrets: dict[str, str]) -> bool:
        altered = {n: _replaced(arguments[n], secrets) for n in secret_args if n in arguments}
        try:
            return compute(rule, {**arguments, **altered}) != key
        except Exception:  # The function checks the secret, or looks it up.
            return any(secret in (key or "") for secret in secrets)

    # A card's issuer and last digits are no secret, and one end of a long secret protects nothing.
    is_weak = changes_with({s: _other_middle(s) if _is_card(s) else _other(s) for s in weak})
    # With no long secret, this also passes a function that never gives the same key twice.
    return is_weak and not changes_with({s: _other_middle(s) for s in strong})


def is_in_tags(
    rules: Iterable[Rule],
    arguments: Mapping[str, Any],
    secret_args: Collection[str],
) -> bool:
    """Whether a function turns a guessable secret into a tag in which no redactor finds it."""
    if not (functions := list(filter(callable, rules))):
        return False

    def made(**named: Any) -> list[str]:
        return tags(functions, named, Redactor())

    def shown(**named: Any) -> list[str]:
        return tags(functions, named, Redactor.for_arguments(named, secret_args))

    # Check both, because an id that equals the secret by chance changes only what is shown.
    return all(is_in_key(rule, arguments, secret_args) for rule in (made, shown))


def is_in_text(text: str, secrets: Iterable[Any]) -> bool:
    """
    Whether the digest of a text, such as an effect's name, would let a reader test guesses.

    `secrets` are the values of a task's `secret_args`.
    """
    weak, strong = _by_strength(secrets)
    # Not inside a longer number, which is some other value.
    patterns = (rf"(?<!\d){re.escape(s)}(?!\d)" for s in weak if len(s) >= _DISTINCT_LENGTH)
    return any(re.search(p, text) for p in patterns) and not any(s in text for s in strong)


def _by_strength(secrets: Iterable[Any]) -> tuple[set[str], set[str]]:
    """Return the texts in these secrets that can be guessed, and those that cannot."""
    texts: set[str] = set()
    for value in secrets:
        if isinstance(value, dict | list):
            # A declared dictionary also holds ids, from which a key may well be made.
            texts |= storage.named_secrets([value])
            texts.update(filter(_is_card, leaves([value])))
        else:
            texts.update(leaves([value]))
    weak = {text for text in texts if len(text) < _UNGUESSABLE_LENGTH or _is_card(text)}
    return weak, texts - weak


def _is_card(text: str) -> bool:
    return any(start == 0 and end == len(text) - 4 for start, end, _ in shapes.cards(text))


def _other(text: str) -> str:
    """Return a text that differs in each character, and is still a number if it was one."""
    others = (str((int(c) + 1) % 10) if c.isdecimal() else "b" if c in "aA" else "a" for c in text)
    return "".join(others)


def _other_middle(text: str) -> str:
    middle = len(text) // 2
    return text[: middle - 1] + _other(text[middle - 1 : middle + 1]) + text[middle + 1 :]


def _replaced(value: Any, texts: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {name: _replaced(item, texts) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, texts) for item in value]
    text = next(leaves([value]), "")
    if text not in texts:
        return value
    return texts[text] if isinstance(value, str) else type(value)(re.sub(r"\D", "", texts[text]))
