"""Making the row that stores a call: its arguments, secrets, keys, tags and metadata."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from ..payloads.arguments import Arguments
from ..payloads.redaction import Redactor, storage
from ..policy import guessable, keys
from ..policy.definitions import Definition, find_definition
from ..store import key_uses
from ..store.jobs import NewJob
from . import context


def maker(definition: Definition) -> Callable[[Arguments], NewJob]:
    """Return a function that checks a call of this task, and returns its row with its keys."""
    policy = definition.policy
    if policy.debounce:
        try:
            keys.check_debounce(policy.unique_key, policy.ordering_key)
        except ValueError as error:
            raise ImproperlyConfigured(f"{definition.name}: {error}") from None
    rules = keys.rules_of(policy)
    has_keys = rules or policy.tags or policy.is_limited

    def make(arguments: Arguments) -> NewJob:
        job = NewJob(*arguments.dump(policy.secret_args))
        definition.check(arguments)
        if has_keys:
            add_keys(job, definition, arguments, rules)
        return job

    return make


class ParentSecrets(NamedTuple):
    """The secrets of the job whose handler enqueues."""

    declared: Redactor
    recognised: Redactor
    # The values of its task's own `secret_args`, without the arguments that only repeat one.
    secret_values: list[Any]


def parent_secrets() -> ParentSecrets | None:
    """Return the secrets of the job whose handler enqueues, or None if there are none."""
    if (job := context.running.get() or context.started_by.get()) is None:
        return None
    # A handler may enqueue thousands, and its payload may be large.
    return context.from_secrets(job, _secrets_of)


def _secrets_of(job: context.CurrentJob) -> ParentSecrets | None:
    redactor = job._redactor()
    declared = storage.searchable(value for _, value in redactor.declared)
    recognised = storage.searchable(redactor.recognised)
    if not (declared or recognised):
        return None
    own = find_definition(job.task).policy.secret_args
    values = [value for name, value in redactor.declared if name in own]
    return ParentSecrets(Redactor(declared), Redactor(recognised), values)


def with_parent_secrets(arguments: Arguments) -> Arguments:
    """Return the arguments, with what they repeat of the running job's secrets kept secret."""
    parent = parent_secrets()
    return arguments.inheriting(parent.declared, parent.recognised) if parent else arguments


def add_metadata(job: NewJob, metadata: str) -> None:
    """Set the job's metadata, encrypted if it holds a secret or repeats one of the job's."""
    if metadata:
        arguments = Arguments.load(job.payload, job.secrets) if job.secrets else Arguments([], {})
        job.metadata = arguments.protect(metadata)


def add_keys(
    job: NewJob, definition: Definition, arguments: Arguments, rules: dict[str, Any]
) -> None:
    """Set the job's tags, and the label and the digest of each key in `rules`."""
    named, redactor = definition.with_defaults(arguments), definition.redactor(arguments)
    job.tags = keys.tags(definition.policy.tags, named, redactor)
    computed = ((name, keys.compute(rule, named)) for name, rule in rules.items())
    made = {name: key for name, key in computed if key is not None}
    if job.secrets and (option := _guessable_option(definition, named, rules, made)):
        raise ValueError(f"The option `{option}` of {definition.name} {guessable.PROBLEM}")
    for name in made.keys() - {"unique_key"}:
        setattr(job, name, keys.label(made[name], rules[name], named, redactor))

    # Digests use the task's oldest name, so that they match those of jobs from before a rename.
    oldest = definition.names[-1]
    if "idempotency_key" in made:
        key = made["idempotency_key"]
        job.key_digest = _digest_from_0_1_0(key, definition, arguments) or keys.digest(key)
    if "unique_key" in made:
        job.unique_digest = keys.flow_digest("unique", oldest, made["unique_key"])
    if "ordering_key" in made:
        job.order_digest = keys.flow_digest("ordering", oldest, made["ordering_key"])
    elif job.unique_digest and definition.policy.debounce:
        job.order_digest = keys.debounce_digest(job.unique_digest)
        job.ordering_key = keys.label(made["unique_key"], rules["unique_key"], named, redactor)
    if "fair_key" in made:
        job.fair_digest = keys.fair_digest(made["fair_key"])
    if definition.policy.is_limited:
        job.limits = definition.policy.limits
    if definition.policy.has_own_limit:
        job.limit_digest = keys.flow_digest("limit", oldest, made.get("concurrency_key", ""))
    if job.key_digest or job.order_digest or job.limits:
        job.key_scope = " ".join(definition.names)


def _digest_from_0_1_0(key: str, definition: Definition, arguments: Arguments) -> str:
    """
    Return the digest under which release 0.1.0 stored this idempotency key, if it has another now.

    That release put a default such as an enum's member into the key as it was, and not as JSON.
    """
    rule, old = definition.policy.idempotency_key, None
    raw, named = definition.defaults | arguments.by_name(), definition.with_defaults(arguments)
    if rule and any(raw[name] is not named[name] for name in raw):
        with suppress(Exception):  # A key function that only takes JSON is newer than that.
            old = keys.compute(rule, raw)
    return keys.digest(old) if old and old != key and key_uses.exists(keys.digest(old)) else ""


def _guessable_option(
    definition: Definition, named: dict[str, Any], rules: dict[str, Any], made: dict[str, str]
) -> str | None:
    """Return the option whose stored value would let a reader find a secret by guessing."""
    policy, parent = definition.policy, parent_secrets()
    for option, key in made.items():
        rule = rules[option]
        # A secret may equal a word of the key's own template by chance.
        inherited = [v for v in parent.secret_values if str(v) not in str(rule)] if parent else []
        has_own_secret = guessable.is_in_key(rule, named, policy.secret_args)
        if has_own_secret or guessable.is_in_text(key, inherited):
            return option
    return "tags" if guessable.is_in_tags(policy.tags, named, policy.secret_args) else None
