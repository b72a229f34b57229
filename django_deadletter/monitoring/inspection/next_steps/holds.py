"""What pauses and outages do to jobs and replays, and what ending one does."""

from collections.abc import Sequence
from datetime import datetime

from django.utils import timezone
from django.utils.text import get_text_list
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ....core.figures import number
from ....models import Job, Key, Replay, ReplayItem
from ....models.base import as_aware
from ... import waits

_OTHERS_SHOWN = 5
_BY_HOLD = {
    "task": _("its task is resumed"),
    "queue": _("its queue is resumed"),
    "service": _("the service is resumed"),
    "throttle": _("the wait that the service has asked for is over"),
    "breaker": _("a probe succeeds"),
}


def for_holds(holds: Sequence[waits.Hold]) -> str:
    """Return what has to happen before a job with these holds runs, or "" if there are none."""
    if not holds:
        return ""
    conditions = []
    for hold in holds:
        if hold.until and hold.kind != "breaker":
            text = gettext("%(condition)s (at %(time)s at the latest)")
            conditions.append(
                text % {"condition": _BY_HOLD[hold.kind], "time": at_time(hold.until)}
            )
        else:
            conditions.append(str(_BY_HOLD[hold.kind]))
    runs = gettext("It runs only when %(conditions)s.")
    runs %= {"conditions": get_text_list(conditions, gettext("and"))}
    if any(hold.key.kind == Key.Kind.LIMIT for hold in holds):
        return f"{gettext('Its breaker has tripped.')} {runs}"
    if names := [hold.name for hold in holds if hold.outage]:
        text = gettext("%(name)s has an outage, so it waits without using attempts.")
        return f"{text % {'name': names[0]}} {runs}"
    return runs


def for_replay(replay: Replay) -> str:
    """Return what holds the jobs that a replay has released, and so the replay, or ""."""
    if replay.finished_at or not (in_force := waits.InForce()).holds:
        return ""
    items = ReplayItem.objects.filter(replay=replay, state=ReplayItem.State.RELEASED)
    jobs = Job.objects.filter(dead_letter__in=items.values("letter")).exclude(state="running")
    subjects = jobs.values_list(*waits.SUBJECT_COLUMNS).distinct()
    found = (hold for each in subjects for hold in in_force.on(waits.Subject(*each)))
    if not (holds := list(dict.fromkeys(found))):
        return ""
    return gettext("Jobs that it has released are held: %(holds)s.") % {"holds": _named(holds)}


def _named(holds: Sequence[waits.Hold]) -> str:
    names = [f"{hold.kind_label} {hold.title}" for hold in holds[:_OTHERS_SHOWN]]
    return ", ".join(names + (["…"] if len(holds) > _OTHERS_SHOWN else []))


def for_resuming(hold: waits.Hold) -> list[str]:
    """Return what ending a hold does to its jobs, in sentences."""
    steps = []
    if not hold.waiting:
        steps.append(gettext("No job waits for it now."))
    elif hold.going:
        text = ngettext(
            "%(count)s waiting job will go on.", "%(count)s waiting jobs will go on.", hold.going
        )
        steps.append(text % {"count": number(hold.going)})
    if kept := hold.waiting - hold.going:
        text = ngettext(
            "%(count)s job will still wait, for another hold, a key or a limit.",
            "%(count)s jobs will still wait, for another hold, a key or a limit.",
            kept,
        )
        steps.append(text % {"count": number(kept)})
    if hold.others:
        steps.append(gettext("Also in force: %(holds)s.") % {"holds": _named(hold.others)})
    if hold.scheduled:
        text = ngettext(
            "%(count)s job is not due yet.", "%(count)s jobs are not due yet.", hold.scheduled
        )
        steps.append(text % {"count": number(hold.scheduled)})
    return steps


def at_time(time: datetime) -> str:
    return f"{timezone.localtime(as_aware(time)):%Y-%m-%d %H:%M %Z}"
