"""The options of Celery's tasks, with what to write in place of each."""

from collections.abc import Iterable

_NONE_NEEDED = "None is needed: "

_ADVICE = {
    ("bind",): "Call current_job() in the handler, or use takes_context=True.",
    ("max_retries", "retry_kwargs"): "Use max_attempts, which counts the first attempt too.",
    ("autoretry_for",): "Use retry_on. Network errors and time-outs are retried without it.",
    ("dont_autoretry_for",): "Use classify. An error that is not recognised is never retried.",
    ("throws",): "Raise errors.Skip for an ending that is expected, or use classify.",
    ("default_retry_delay", "retry_backoff", "retry_backoff_max"): (
        "Use backoff: the first delay, which then grows, or a list of delays."
    ),
    ("retry_jitter",): "Use jitter, in seconds.",
    ("time_limit", "soft_time_limit"): "Use timeout.",
    ("queue", "routing_key", "exchange"): "Use queue_name, on @task or in .using().",
    ("countdown", "eta"): "Use .using(run_after=...) when you enqueue.",
    ("name", "shadow"): "A task is named by its dotted path. Use aliases for its old names.",
    ("expires",): (
        "Use retry_window to bound the retries. To drop a job that has become stale, raise "
        "errors.Skip if current_job().scheduled_at is too long ago."
    ),
    ("result_expires",): "Use retention.",
    ("base", "on_failure", "on_success", "on_retry", "before_start", "after_return"): (
        'Use DEADLETTER["MIDDLEWARE"] for shared code, and DEADLETTER["POLICY"] for shared options.'
    ),
    (
        *("acks_late", "acks_on_failure_or_timeout", "acks_on_failure", "acks_on_timeout"),
        *("reject_on_worker_lost", "retry_on_worker_lost", "delivery_mode"),
    ): _NONE_NEEDED + "a job is stored until it has ended, and runs again if its worker is lost.",
    ("ignore_result", "store_errors_even_if_ignored", "store_eager_result"): (
        _NONE_NEEDED + "a result or an error is stored with its job, and retention says how long."
    ),
    ("track_started", "send_events", "trail"): (
        _NONE_NEEDED + "a job's state, and the jobs that it enqueues, are always recorded."
    ),
    ("serializer", "compression"): _NONE_NEEDED + "arguments are stored as JSON.",
    ("typing", "pydantic", "pydantic_strict", "pydantic_context", "pydantic_dump_kwargs"): (
        _NONE_NEEDED + "arguments are checked and converted by the function's type hints."
    ),
    ("shared", "lazy", "abstract"): _NONE_NEEDED + "a worker finds a task by its dotted path.",
}
ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names}


def refuse(names: Iterable[str]) -> None:
    """Raise a `ValueError` with the advice for each of these options that is Celery's."""
    if found := [f"{name} is Celery's option. {ADVICE[name]}" for name in names if name in ADVICE]:
        raise ValueError("\n".join(found))


_METHODS = {
    ("delay",): "Use .enqueue().",
    ("apply_async",): "Use .enqueue(), after .using(run_after=..., queue_name=...) if need be.",
    ("apply", "run"): "Use .call().",
    ("s", "si", "signature", "subtask", "map", "starmap", "chunks"): (
        "Use enqueue_many() for a group, gather() for a chord, and step() for a chain."
    ),
    ("retry",): "Raise errors.Transient in the handler.",
    ("AsyncResult",): "Use .get_result().",
}
METHOD_ADVICE = {name: advice for names, advice in _METHODS.items() for name in names}
