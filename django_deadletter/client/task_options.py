"""The options of `@task` as type checkers see them. `policy/options.py` has their rules."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict

Duration = float | timedelta
# A function, or its dotted path.
Function = Callable[..., Any] | str
# A format string, or a function of the task's arguments.
Rule = Callable[..., Any] | str
# `Sequence[str]` would let one bare string pass.
Names = list[str] | tuple[str, ...] | set[str] | frozenset[str]


class TaskOptions(TypedDict, total=False):
    """Django's options but `takes_context`, and then each field of `Policy`."""

    priority: int
    queue_name: str
    backend: str

    max_attempts: int | Mapping[Any, int]
    backoff: Duration | Sequence[Duration] | Function
    jitter: Duration
    timeout: Duration
    retry_window: Duration | None
    retry_on: type[BaseException] | Sequence[type[BaseException] | str]
    classify: Function | None
    max_same_error: int | None
    best_effort: bool

    secret_args: Names
    idempotency_key: Rule | None
    idempotency_ignores: Names
    side_effects: Names | None
    atomic: bool
    precheck: Function | None

    version: int
    upgrade: Function | None
    aliases: Names
    decode: Function

    keep_log: bool
    retention: Duration | None
    owner: str
    tags: Rule | Sequence[Rule]
    editable: Names | None
    needs_approval: bool
    replay_rate: float

    unique_key: Rule | None
    debounce: Duration | None
    ordering_key: Rule | None
    concurrency_key: Rule | None
    concurrency_limit: int | None
    rate_limit: str | int | tuple[int, Duration] | list[Any] | None
    breaker: int | None
    uses: Names
    fair_key: Rule | None
    schedule: str | Duration | dict[str, Any] | None
