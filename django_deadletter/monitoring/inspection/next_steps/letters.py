"""What a person can do about a dead letter."""

from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ....errors import Category, ResultMissing
from ....execution.conflicts import Difference, KeyCheck
from ....models import DeadLetter, Job
from ....policy.definitions import find_definition
from ....services import redacted
from ....services.replay import progress
from ....services.undo import undoing
from ....services.verdicts import Cause, Verdict
from ....store import claims
from ... import waits
from ...groups import ADVICE, SETTLED
from .holds import for_holds
from .jobs import ERASED, for_job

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


def for_letter(letter: DeadLetter, verdict: Verdict) -> list[str]:
    if letter.state == DeadLetter.State.REPLAYING and (why := progress.why_waiting(letter)):
        return [why]
    if letter.state != DeadLetter.State.OPEN:
        return [_about_closed(letter)]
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
    elif lacks_result(letter):
        steps = [_("It needs the result of an effect that happened. Supply that, then replay.")]
    elif letter.reason == "cannot_decode":
        steps = [_("Fix the task's decoder or what else refused the message, and then replay it.")]
    elif letter.is_fixed and not verdict.cause:
        steps = [_("Its arguments have been edited, so it is ready to be replayed.")]
    else:
        choice = _("Its error does not pass by itself, so a replay asks for an explicit choice.")
        steps = [ADVICE[Category(letter.category)], verdict.cause and choice]
    if not verdict.is_blocked and (holds := _holds_on_replay(letter)):
        steps.append(f"{gettext('A replay would have to wait.')} {for_holds(holds)}")
    return [str(step) for step in (*steps, _about_order(letter)) if step]


def lacks_result(letter: DeadLetter) -> bool:
    """Return whether a job died for want of the result of an effect that happened."""
    return letter.error_type.endswith(f".{ResultMissing.__name__}")


def _holds_on_replay(letter: DeadLetter) -> list[waits.Hold]:
    if not (in_force := waits.InForce()).holds:
        return []
    limits = Job.objects.values_list("limit_digest", "limits").get(pk=letter.job_id)
    return in_force.on(waits.Subject(letter.task, letter.queue, *limits))


def _about_closed(letter: DeadLetter) -> str:
    """Return what happens next to a dead letter that is not open."""
    job = Job.objects.defer(*redacted.LARGE_FIELDS).get(pk=letter.job_id)
    if job.erased_at:
        return str(ERASED)
    if undoing.is_undone(job):
        return gettext("Its work has been undone, so it can never be replayed.")
    advice = str(_BY_LETTER_STATE[letter.state])
    return advice if job.finished_at else f"{advice} {for_job(job)}"


def why_it_gave_up(letter: DeadLetter, job: Job) -> str:
    """Return which limit ended a job whose failure is of a kind that is retried, or ""."""
    # `retries.give_up` adds it to the job's reason, in brackets.
    why = job.reason.removeprefix(f"{letter.reason} (")
    return why.removesuffix(")") if job.state == Job.State.DEAD and why != job.reason else ""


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
