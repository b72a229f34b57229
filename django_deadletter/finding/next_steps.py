"""What to do next about a dead letter or a job, in a sentence or two."""

from django.utils.translation import gettext_lazy as _

from ..errors import Category
from ..models import DeadLetter, Job
from ..monitoring.groups import ADVICE, SETTLED
from ..replay.verdicts import Cause, Verdict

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
    "blocked": _("It waits for another job with its key, and then runs by itself."),
    "queued": _("It is ready. If it stays here, check that a worker serves its queue."),
    "running": _("A worker has it now."),
    "dead": _("It will not run again by itself. Its dead letter says what to do."),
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
    elif letter.is_fixed and not verdict.cause:
        steps = [_("Its arguments have been edited, so it is ready to be replayed.")]
    else:
        choice = _("Its error does not pass by itself, so a replay asks for an explicit choice.")
        steps = [ADVICE[Category(letter.category)], verdict.cause and choice]
    return [str(step) for step in steps if step]


def for_job(job: Job) -> str:
    return str(_BY_JOB_STATE.get(job.state, ""))
