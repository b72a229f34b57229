"""Findings about work that can be done twice, although every effect is recorded."""

import dis
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from datetime import timedelta
from string import Formatter
from types import CodeType, FunctionType
from typing import Any

from django.db.models import Max, Min

from ...core.conf import config
from ...errors import UnknownTask
from ...execution.dry_run import rolled_back
from ...models import Effect, Job, Key
from ...models.effect import HAS_BEGUN
from ...models.job import OWN_SOURCE
from ...payloads.arguments import Arguments
from ...payloads.redaction import MASK, Redactor
from ...policy import keys
from ...policy.definitions import Definition, define, load_definition
from ...policy.names import import_task_modules
from .context import BATCH, Context, Finding

# For this long, workers with a task's old name may have run beside those with its new one.
_LONGEST_DEPLOY = timedelta(days=1)
# The kinds of entry that do work, and so keep it from being done again.
_WORK = {Effect.Kind.EFFECT, Effect.Kind.STEP, Effect.Kind.GATHER}


def unguarded_side_effects(context: Context) -> Iterator[Finding]:
    for definition in context.definitions:
        policy = definition.policy
        is_guarded = policy.idempotency_key or policy.atomic
        if policy.side_effects and not is_guarded and not context.kinds(definition) & _WORK:
            yield Finding(
                "warning",
                "side_effects_unguarded",
                definition.name,
                f"It {' and '.join(policy.side_effects)}, but has no idempotency_key, and no call "
                "of effect() or step() was found. A retry, a replay or a second enqueue does it "
                "again.",
                "Wrap each action in effect(), and give the task an idempotency_key.",
            )


def effects_without_keys(context: Context) -> Iterator[Finding]:
    for definition in context.definitions:
        # Each tick of a schedule is enqueued once, and is meant to do its effects anew.
        needs_none = definition.policy.idempotency_key or definition.policy.schedule
        if not needs_none and Effect.Kind.EFFECT in context.kinds(definition):
            yield Finding(
                "warning",
                "effects_without_key",
                definition.name,
                "It has effects but no idempotency_key. They happen once for each job, so a second "
                "enqueue, as from a double click or a repeated webhook, does them again.",
                "Give it an idempotency_key that names the work. If every enqueue is meant to act, "
                "say so with idempotency_key=lambda **arguments: None.",
            )


def repeated_enqueues(context: Context) -> Iterator[Finding]:
    for definition in context.definitions:
        policy = definition.policy
        if policy.atomic or max(policy.max_attempts.values()) == 1 or not policy.window:
            continue
        enqueued = context.calls[definition.name].enqueued
        if names := sorted(n for n, task in enqueued.items() if not _may_repeat(define(task))):
            can_be_atomic = not definition.is_async and not context.kinds(definition)
            yield Finding(
                "warning",
                "enqueues_again",
                definition.name,
                f"It enqueues {', '.join(names)} and is not atomic, so a retry after that point "
                "enqueues the same work again, and both jobs run.",
                "Enqueue it in a step(), or give what it enqueues an idempotency_key, or "
                "side_effects=[] if running twice does no harm."
                + (" Or give this task atomic=True." if can_be_atomic else ""),
            )


def work_before_waits(context: Context) -> Iterator[Finding]:
    for definition in context.definitions:
        calls = context.calls[definition.name]
        harmless = {name for name, task in calls.enqueued.items() if _may_repeat(define(task))}
        if names := sorted(calls.before_waits - harmless):
            work = (f"enqueues {n}" if n in calls.enqueued else f"calls {n}()" for n in names)
            yield Finding(
                "warning",
                "work_before_wait",
                definition.name,
                f"It {', '.join(work)} before a wait, outside any step or effect. A handler that "
                "goes on after a wait runs from its top, so every job does that again.",
                "Put database writes and enqueues in step(), and other actions in effect().",
            )


def _may_repeat(child: Definition) -> bool:
    policy = child.policy
    return bool(policy.idempotency_key or policy.unique_key or policy.side_effects == ())


def changed_keys(context: Context) -> Iterator[Finding]:
    definitions = {name: each for each in context.definitions for name in each.names}
    changed: dict[str, str] = {}
    for job in _keyed_jobs(context):
        definition = definitions.get(job.task)
        if definition and definition.name not in changed and _has_another_key(definition, job):
            changed[definition.name] = job.idempotency_key
    # Effects outlive their jobs, but keep only the key's text and not the arguments.
    effects = Effect.objects.exclude(idempotency_key="")
    for task, key in effects.filter(pk__in=_oldest_and_newest(effects)).values_list(
        "task", "idempotency_key"
    ):
        if (definition := definitions.get(task)) and not _could_make(definition, key):
            changed.setdefault(definition.name, key)
    for name, key in changed.items():
        yield Finding(
            "warning",
            "key_changed",
            name,
            f"Its idempotency_key no longer gives the stored key {Redactor().text(key)!r}. If work "
            "that was done under the old keys is enqueued again, it is done again.",
            "Bring the old idempotency_key back, or make it a function that gives old work its "
            "old keys. If old work cannot be enqueued again, this ends when those keys expire.",
        )


def _oldest_and_newest(rows: Any, *more: str) -> set[int]:
    """Return the ids of each task's oldest and newest row, which no busy task can crowd out."""
    ends = rows.values_list("task", *more).annotate(Min("pk"), Max("pk"))
    return {pk for row in ends for pk in row[-2:]}


def _keyed_jobs(context: Context) -> Iterator[Any]:
    """Yield a sample of the jobs that have a key, and still the arguments that it was made from."""
    jobs = Job.objects.filter(
        key_digest__gt="", source=OWN_SOURCE, erased_at=None, original_payload=""
    )
    newest = jobs.order_by("-pk").values_list("pk", flat=True)[: context.sample]
    ids = sorted({*newest, *_oldest_and_newest(jobs, "version")})
    columns = "task", "version", "payload", "secrets", "key_digest", "idempotency_key"
    for start in range(0, len(ids), BATCH):
        yield from jobs.filter(pk__in=ids[start : start + BATCH]).values_list(*columns, named=True)


def _has_another_key(definition: Definition, job: Any) -> bool:
    """Return whether a new job with these arguments would certainly get another key."""
    if not (rule := definition.policy.idempotency_key):
        return True
    if callable(rule) and not _uses_only_its_arguments(rule):
        return False
    is_old = job.version != definition.policy.version
    # Arguments that no longer fit cannot be compared, but the key's text still can.
    with suppress(Exception), rolled_back() if is_old else nullcontext():
        stored = Arguments.load(job.payload, job.secrets)
        named = definition.with_defaults(definition.upgraded(stored, job.version))
        used: Any = job.payload
        if isinstance(rule, str) and not is_old:
            used = [named[name] for name in keys.fields_of(rule)]
        # A mask stands in for each secret that has been erased.
        if job.secrets or MASK not in str(used):
            key = keys.compute(rule, named)
            return key is None or keys.digest(key) != job.key_digest
    return not _could_make(definition, job.idempotency_key)


def _uses_only_its_arguments(function: Callable[..., Any]) -> bool:
    """Return whether a key function is pure. Another may read the clock, a tenant or a table."""
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return not any(_reads_outside(code, function.__globals__) for code in codes)


def _reads_outside(code: CodeType, module: dict[str, Any]) -> bool:
    return any(
        step.opname == "IMPORT_NAME" or (step.opname == "LOAD_GLOBAL" and step.argval in module)
        for step in dis.get_instructions(code)
    )


def _could_make(definition: Definition, shown: str) -> bool:
    """Return whether a key, as it is shown, may come from the task's present idempotency_key."""
    if not isinstance(rule := definition.policy.idempotency_key, str):
        return rule is not None
    if MASK in shown or "\\" in shown or shown.endswith("…") or shown.startswith("sha256:"):
        return True  # It was masked, escaped, cut short or hashed for showing.
    parts = Formatter().parse(rule)
    pattern = "".join(re.escape(text) + ("" if name is None else ".*") for text, name, *_ in parts)
    return re.fullmatch(pattern, shown) is not None


def renamed_tasks(context: Context) -> Iterator[Finding]:
    keyed = {each.name: each.names for each in context.definitions if each.policy.idempotency_key}
    for name, options in config().OVERRIDES.items():  # Those of other queues are only here.
        if options.get("idempotency_key"):
            keyed.setdefault(name, (name, *options.get("aliases", ())))
    uses = _uses_of_keys()
    for old in filter(_is_gone, uses):
        # A task that had keys long before this one's last is not its successor. With no
        # possible successor, it was removed and not renamed.
        since = max(uses[old]) - _LONGEST_DEPLOY
        successors = sorted(
            new
            for new, names in keyed.items()
            if all(used >= since for name in names for used in uses.get(name, ()))
        )
        if successors:
            same_name = [new for new in successors if _last_part(new) == _last_part(old)]
            likely = same_name or successors
            guess = f" (perhaps {likely[0]})" if len(likely) == 1 else ""
            yield Finding(
                "warning",
                "keys_without_task",
                old,
                "Idempotency keys or effects are stored under this name, which no task has. If it "
                "was renamed, work that is enqueued again under the new name is done again.",
                f"Add {old!r} to the aliases of its successor{guess}. If it was removed, this "
                "ends when its keys expire.",
            )


def _uses_of_keys() -> dict[str, list[Any]]:
    """Return, by task, the first and last times of the stored keys under which work was done."""
    succeeded = Key.objects.filter(kind=Key.Kind.IDEMPOTENCY, succeeded_by__isnull=False)
    begun = Effect.objects.filter(HAS_BEGUN, kind__in=_WORK).exclude(idempotency_key="")
    uses: dict[str, list[Any]] = defaultdict(list)
    for rows, time in (succeeded, "used_at"), (begun, "started_at"):
        for task, *times in rows.values_list("task").annotate(Min(time), Max(time)):
            uses[task] += times
    return dict(uses)


def _is_gone(name: str) -> bool:
    broken = tuple(f"{module}." for module, error in import_task_modules().items() if error)
    if name in config().OVERRIDES or name.startswith(broken):
        return False
    try:
        load_definition(name)
    except UnknownTask:
        return True
    return False


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
