"""The detectors for waits at the gate. A key is made from arguments, so no alert names one."""

from collections import defaultdict
from datetime import UTC, datetime
from functools import partial

from django.db.models import Count, Max

from ...core.conf import config
from ...models import DeadLetter, Job, Key, Watch
from ...models.base import as_aware
from ...policy.definitions import find_definition
from ...services.pausing import name_of
from ...store import db, pauses
from .. import waits
from .alert import Alert, link
from .raising import DAILY, remind, store


def tripped_breakers() -> int:
    """One alert for the trips of a task since its last, because each tenant may have a breaker."""
    trips = defaultdict(list)
    tripped = Key.objects.filter(kind=Key.Kind.LIMIT, paused_at__isnull=False)
    for task, at in tripped.values_list("task", "paused_at"):
        trips[task].append(int((at or 0) * 1e6))
    if not trips:
        return 0
    told = dict(Watch.objects.filter(topic="breaker").values_list("subject", "mark"))
    raised = 0
    for task, times in trips.items():
        seen = told.get(task, 0)
        if new := [at for at in times if at > seen]:
            definition = find_definition(task)
            alert = Alert(
                "breaker_tripped",
                f"Breakers of {definition.name} have tripped: {len(new)}. Their jobs wait",
                len(new),
                datetime.fromtimestamp(min(new) / 1e6, UTC),
                link("pause_changelist"),
                task=definition.name,
                owner=definition.policy.owner,
            )
            raised += store(alert, "breaker", task, 0, seen, max(new), urgent=True)
    return raised


def stopped_ordering_keys() -> int:
    def describe(count: int, latest: int) -> Alert:
        letter = DeadLetter.objects.get(pk=latest)
        return Alert(
            "ordering_key_stopped",
            f"Ordering keys of {letter.task} have stopped behind a dead job: {count}",
            count,
            as_aware(letter.died_at),
            link("deadletter_change", latest) if count == 1 else link("pause_changelist"),
            task=letter.task,
            queue=letter.queue,
            job_id=letter.job_id,
            attempt=Job.objects.values_list("attempts", flat=True).get(pk=letter.job_id),
            category=letter.category,
            owner=letter.owner,
        )

    rows = waits.stopping_letters().values_list("task").annotate(n=Count("*"), latest=Max("pk"))
    troubles = {task: partial(describe, count, latest) for task, count, latest in rows}
    return remind("ordering", troubles, config().ALERT_DIGEST_INTERVAL)


def long_pauses() -> int:
    def describe(key: Key) -> Alert:
        name, is_task = name_of(key), key.kind != Key.Kind.QUEUE_PAUSE
        what = (
            "A breaker of" if key.kind == Key.Kind.LIMIT else "The task" if is_task else "The queue"
        )
        waiting = sum(h.waiting for h in waits.holds() if (h.key.kind, h.name) == (key.kind, name))
        return Alert(
            "long_pause",
            f"{what} {name} is still paused ({waiting} waiting)",
            waiting,
            datetime.fromtimestamp(key.paused_at or 0, UTC),
            link("pause_changelist"),
            task=name if is_task else "",
            queue="" if is_task else name,
            owner=find_definition(name).policy.owner if is_task else "",
        )

    old = pauses.in_force().filter(paused_at__lt=db.now() - config().ALERT_PAUSE_AGE)
    # With the time in it, a later pause is news.
    # A task's breakers make one between them.
    since = {key: "" if key.kind == Key.Kind.LIMIT else key.paused_at for key in old}
    troubles = {f"{k.kind} {name_of(k)} {at}": partial(describe, k) for k, at in since.items()}
    return remind("pause", troubles, DAILY)
