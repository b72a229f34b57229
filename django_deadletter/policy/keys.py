"""Keys and tags, computed from a job's arguments."""

import re
from collections.abc import Iterable, Mapping
from hashlib import sha256
from string import Formatter
from typing import Any

from ..core.text import one_line
from ..payloads.redaction import MASK, Redactor
from .options import KEY, Policy, Rule, options_marked

# The names of the options that make a key.
OPTIONS = options_marked(KEY)
# Those of a job that must never be merged into another.
WITHOUT_UNIQUE = tuple(name for name in OPTIONS if name != "unique_key")
_MOST_TAGS = 100
# How the digest begins of the ordering key that `debounce` makes from a `unique_key`.
DEBOUNCED = "debounced:"


def rules_of(policy: Policy, options: Iterable[str] = OPTIONS) -> dict[str, Rule]:
    """Return by option the rules from which a policy makes keys."""
    return {name: rule for name in options if (rule := getattr(policy, name))}


def fields_of(template: str) -> set[str]:
    """Return the names of the arguments that a format string uses."""
    fields = (field for _, field, _, _ in Formatter().parse(template) if field is not None)
    return {re.split(r"[.\[]", field)[0] for field in fields}


def compute(rule: Rule, arguments: Mapping[str, Any]) -> str | None:
    """Return the key for these arguments, or None if a key function gives the job no key."""
    key = rule(**arguments) if callable(rule) else _format(rule, arguments)
    if key == "":
        raise ValueError("The key is empty, so unrelated jobs would share it.")
    return None if key is None else str(key)


def digest(key: str) -> str:
    # The digest has no salt, because a key must still match after SECRET_KEY is rotated.
    return sha256(key.encode(errors="surrogatepass")).hexdigest()


def flow_digest(kind: str, task: str, key: str) -> str:
    """Return a digest that includes a key's kind and task, for look-ups by digest alone."""
    return digest("\0".join([kind, task, key]))


def debounce_digest(unique_digest: str) -> str:
    """Return the digest of the ordering key that keeps a debounced key's runs apart."""
    return (DEBOUNCED + unique_digest)[: len(unique_digest)]


def check_debounce(unique_key: Rule | None, ordering_key: Rule | None) -> None:
    """Raise `ValueError` unless a task with these keys can have `debounce`."""
    if not unique_key:
        raise ValueError(
            "debounce needs a unique_key, which says which requests are for the same thing, such "
            'as unique_key="{product_id}".'
        )
    # A job has one ordering key. The task's own keeps runs apart if they all share it.
    if ordering_key in (None, unique_key) or (
        isinstance(ordering_key, str)
        and fields_of(ordering_key)
        <= (fields_of(unique_key) if isinstance(unique_key, str) else set())
    ):
        return
    raise ValueError(
        "debounce already runs the jobs of one unique_key in order. With an ordering_key too, "
        "write both as format strings, and put each argument of the ordering_key in the unique_key."
    )


def fair_digest(key: str) -> str:
    """Return a short digest, for a small index. Tasks share it, so a tenant has one turn in all."""
    return flow_digest("fair", "", key)[:16]


def label(key: str, rule: Rule, arguments: Mapping[str, Any], redactor: Redactor) -> str:
    """Return the key as people may see it, with its secrets masked."""
    used = arguments.keys() if callable(rule) else fields_of(rule)
    hidden = {name for name in used if redactor.hides(name)}
    if hidden and callable(rule):
        # A function can turn a secret into something that no redactor would recognise.
        return f"sha256:{digest(key)[:16]}"
    if hidden and isinstance(rule, str):
        key = "".join(
            text + ("" if field is None else _shown(field, spec, conversion, arguments, hidden))
            for text, field, spec, conversion in Formatter().parse(rule)
        )
    return one_line(redactor.text(key, 2000))


def tags(rules: Iterable[Rule], arguments: Mapping[str, Any], redactor: Redactor) -> list[str]:
    """Return a job's tags, with secrets masked. A function may return one tag, several or None."""
    found: list[str] = []
    for rule in rules:
        if not callable(rule):
            found.append(label(_format(rule, arguments), rule, arguments, redactor))
            continue
        made = rule(**arguments)
        for tag in made if isinstance(made, list | tuple | set) else [made]:
            found.append("" if tag is None else one_line(redactor.text(str(tag), 2000)))
    if len(found) > _MOST_TAGS:
        raise ValueError(f"A job can have at most {_MOST_TAGS} tags.")
    return sorted(set(filter(None, found)))


def _format(rule: str, arguments: Mapping[str, Any]) -> str:
    try:
        return rule.format_map(arguments)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"{rule!r} does not fit the arguments ({problem}).") from None


def _shown(
    field: str,
    spec: str | None,
    conversion: str | None,
    arguments: Mapping[str, Any],
    hidden: set[str],
) -> str:
    template = "{" + field + (f"!{conversion}" if conversion else "") + f":{spec or ''}" + "}"
    return MASK if fields_of(template) & hidden else template.format_map(arguments)
