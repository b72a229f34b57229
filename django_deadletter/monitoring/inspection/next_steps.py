"""Advice on what to do next about a dead letter or a job, in a sentence or two."""

from typing import Any

from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...errors import Category, ResultMissing
from ...execution.conflicts import Difference, KeyCheck
from ...models import DeadLetter, Job, Key
from ...policy.definitions import find_definition
from ...services.replay import progress
from ...services.verdicts import Cause, Verdict
from ...store import claims
from ...store.gate import rules
from .. import waits
from ..groups import ADVICE, SETTLED

_IF_BLOCKED = {
    Cause.TASK_GONE: _("Deploy code that has this task, or an alias for it. Or dismiss it."),
    Cause.KEY_SUCCEEDED: _("Its work is done, so it can be dismissed."),
    Cause.KEY_IN_USE: _("Wait for that job. If it succeeds, dismiss this one."),
    Cause.EFFECT_IN_DOUBT: ADVICE[Category.EFFECT_IN_DOUBT],
    Cause.EFFECT_CHANGED: ADVICE[Category.EFFECT_CHANGED],
}
_IF_RISKY = {
    Cause.EDITED_AFTER_EFFECT: _(
        "It was edited after one of its effects began with the old arguments. That effect is not "
        "done again with the new ones, so a replay asks for an explicit choice."
    ),
    Cause.OVERTAKEN: _(
        "Later jobs with its ordering key have run. A replay may overwrite what they wrote, so it "
        "asks for an explicit choice."
    ),
}
_LATER_JOBS_SHOWN = 10
_BY_LETTER_STATE = {
    "replaying": _("A replay has it. If it fails again, it is reopened."),
    "resolved": _("Nothing is left to do."),
    "dismissed": _("Its job will not run again, unless it is reopened and replayed."),
}
_BY_JOB_STATE = {
    "scheduled": _("It waits for its time, and then runs by itself."),
    "queued": _("It is ready. If it stays here, check that a worker serves its queue."),
    "running": _("A worker has it now."),
    "dead": _("It will not run again by itself. Its dead letter says what to do."),
}
_BY_KEY: dict[str, Any] = {
    Key.Kind.IDEMPOTENCY: _("It goes on when the job that holds its idempotency key ends."),
    Key.Kind.ORDERING: _(
        "It runs after the earlier jobs with its ordering key. If one of them is dead, "
        "replay or dismiss that one."
    ),
    Key.Kind.TASK_PAUSE: _("It runs when its task is resumed."),
    Key.Kind.QUEUE_PAUSE: _("It runs when its queue is resumed."),
}


def for_letter(letter: DeadLetter, verdict: Verdict) -> list[str]:
    if letter.state == DeadLetter.State.REPLAYING and (why := progress.why_waiting(letter)):
        return [why]
    if letter.state != DeadLetter.State.OPEN:
        return [str(_BY_LETTER_STATE[letter.state])]
    if verdict.cause and verdict.is_blocked:
        cause = (
            f"{verdict.cause.label} ({verdict.detail})" if verdict.detail else verdict.cause.label
        )
        steps = [
            _("It cannot be replayed. %(cause)s.") % {"cause": cause},
            _IF_BLOCKED.get(verdict.cause),
        ]
        if (letter.category, verdict.cause) == (Category.KEY_CONFLICT, Cause.KEY_SUCCEEDED):
            steps[1] = _(
                "That job had other arguments, so what this one asks for has not been done. If it "
                "is wanted, enqueue it with another key. Then dismiss this one."
            )
    elif verdict.cause in _IF_RISKY:
        steps = [_IF_RISKY[verdict.cause]]
    elif any(effect.in_doubt for effect in verdict.effects):
        steps = [
            _(
                "An effect is in doubt, but the task can settle that by asking the provider again. "
                "It is safe to replay when the provider is back."
            )
        ]
    elif (
        letter.category in (Category.EFFECT_IN_DOUBT, Category.EFFECT_CHANGED) and not verdict.cause
    ):
        steps = [SETTLED]
    elif letter.corrected_at and letter.corrected_at > letter.died_at:
        steps = [_("One of its effects has been corrected, so it is ready to be replayed.")]
    elif letter.error_type.endswith(f".{ResultMissing.__name__}"):
        steps = [_("It needs the result of an effect that happened. Supply that, then replay.")]
    elif letter.reason == "cannot_decode":
        steps = [_("Fix the task's decoder or what else refused the message, and then replay it.")]
    elif letter.is_fixed and not verdict.cause:
        steps = [_("Its arguments have been edited, so it is ready to be replayed.")]
    else:
        choice = _("Its error does not pass by itself, so a replay asks for an explicit choice.")
        steps = [ADVICE[Category(letter.category)], verdict.cause and choice]
    return [str(step) for step in (*steps, _about_order(letter)) if step]


def differences(letter: DeadLetter) -> list[Difference]:
    """Return the arguments in which a key conflict's job differs from the key's earlier job."""
    if letter.category != Category.KEY_CONFLICT or letter.state != DeadLetter.State.OPEN:
        return []
    claim = claims.as_if_replayed(Job.objects.get(pk=letter.job_id))
    return KeyCheck(claim, find_definition(letter.task)).differences()


def later_jobs(verdict: Verdict) -> list[int]:
    """Return the ids of the latest jobs that have overtaken this one under its ordering key."""
    if verdict.cause is not Cause.OVERTAKEN:
        return []
    later = Job.objects.filter(
        pk__range=(verdict.job + 1, verdict.other_job),
        order_digest__in=Job.objects.filter(pk=verdict.job).values("order_digest"),
        started_at__isnull=False,
    )
    return list(later.order_by("-pk").values_list("pk", flat=True)[:_LATER_JOBS_SHOWN])[::-1]


def _about_order(letter: DeadLetter) -> str:
    if (count := waits.behind(Job.objects.only("order_digest").get(pk=letter.job_id))) is None:
        return ""
    return ngettext(
        "It has stopped its ordering key, and %(count)s job waits behind it. "
        "Replaying or dismissing it lets that job go on.",
        "It has stopped its ordering key, and %(count)s jobs wait behind it. "
        "Replaying or dismissing it lets them go on.",
        count,
    ) % {"count": count}


def for_job(job: Job, waits_for: Key | None) -> str:
    if job.is_brokered and job.state == Job.State.QUEUED:
        text = gettext("It waits for a worker of %(source)s. Maintenance sends it there.")
        return text % {"source": job.source}
    if job.cancel and job.is_brokered:
        return gettext("It was cancelled, so this attempt is its last.")
    if job.cancel:
        return str(_("It was cancelled, and its worker is about to stop it."))
    if waits_for is None:
        return str(_BY_JOB_STATE.get(job.state, ""))
    return str(_BY_KEY.get(waits_for.kind) or _about_limit(waits_for))


def _about_limit(key: Key) -> str:
    limits = rules.limits_of(key.limits)
    if key.paused_at is not None:
        return gettext("Its breaker has tripped. It runs when a probe gets an answer.")
    if limits.concurrency and (len(key.holders) >= limits.concurrency or not limits.rate):
        text = gettext("It waits for a place under its concurrency limit of %(limit)s.")
        return text % {"limit": limits.concurrency}
    if limits.rate:
        text = gettext("It waits for its rate limit of %(rate)s in %(seconds)g s.")
        return text % {"rate": limits.rate, "seconds": limits.period}
    return gettext("It is about to be let through.")
