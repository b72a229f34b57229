"""What to do next about a dead letter or a job, in a sentence or two."""

from typing import Any

from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..errors import Category
from ..models import DeadLetter, Job, Key
from ..monitoring import waits
from ..monitoring.groups import ADVICE, SETTLED
from ..replay.verdicts import Cause, Verdict
from ..store.gate import rules

_IF_BLOCKED = {
    Cause.TASK_GONE: _("Deploy code that has this task, or an alias for it. Or dismiss it."),
    Cause.KEY_SUCCEEDED: _("Its work is done, so it can be dismissed."),
    Cause.KEY_IN_USE: _("Wait for that job. If it succeeds, dismiss this one."),
    Cause.EFFECT_IN_DOUBT: ADVICE[Category.EFFECT_IN_DOUBT],
}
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
    elif letter.category == Category.EFFECT_IN_DOUBT and not verdict.cause:
        steps = [SETTLED]
    elif letter.reason == "cannot_decode":
        steps = [_("Fix the task's decoder or what else refused the message, and then replay it.")]
    elif letter.is_fixed and not verdict.cause:
        steps = [_("Its arguments have been edited, so it is ready to be replayed.")]
    else:
        choice = _("Its error does not pass by itself, so a replay asks for an explicit choice.")
        steps = [ADVICE[Category(letter.category)], verdict.cause and choice]
    return [str(step) for step in (*steps, _about_order(letter)) if step]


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
