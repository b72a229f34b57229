"""The overview's numbers in words, each with the address of its rows."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ...core.figures import age, duration, number, share
from ...models import Job, ReplayItem
from ...monitoring import figures
from ...services.verdicts import Letters
from ...store.activity import Activity
from .charts import Link

_NOTHING = "\N{EN DASH}"


class Tile(NamedTuple):
    label: Any
    value: str
    url: str
    # A second line, which may have rows of its own.
    note: str = ""
    note_url: str = ""
    is_alarming: bool = False


def of_letters(letters: Letters, now: datetime, link: Link, page_of: Link) -> Iterator[Tile]:
    counts = figures.letter_counts(letters, now)
    yield Tile(
        _("Open dead letters"),
        number(counts["open"]),
        link(),
        _("%(count)s being replayed") % {"count": number(counts["replaying"])},
        link(state="replaying"),
        is_alarming=counts["open"] > 0,
    )

    yesterday = now - timedelta(days=1)
    last_day = link(state="all", died_at__gte=yesterday)
    yield Tile(
        _("Added in the last hour"),
        number(counts["last_hour"]),
        link(state="all", died_at__gte=now - timedelta(hours=1)),
        _("%(count)s an hour over 24 hours") % {"count": number(counts["last_day"] / 24)},
        last_day,
    )

    if oldest := figures.oldest_open(letters):
        function = oldest.task.rpartition(".")[2]
        yield Tile(_("Oldest open"), age(oldest.created_at, now), page_of(oldest.pk), function)
    else:
        yield Tile(_("Oldest open"), _NOTHING, link())

    wait = figures.time_to_dead_letter(letters, yesterday)
    shown = _NOTHING if wait is None else duration(wait)
    yield Tile(_("Time to dead letter"), shown, last_day, _("median over 24 hours"))


def of_attempts(periods: list[Activity], url: str) -> Tile:
    done, failed = sum(each.done for each in periods), sum(each.failed for each in periods)
    note = _("%(share)s of attempts failed") % {"share": share(failed, done + failed)}
    return Tile(_("Done in the last hour"), number(done), url, note if done + failed else "")


def of_jobs(jobs: QuerySet[Job], link: Link) -> Iterator[Tile]:
    # Each is counted by itself, from the partial index of its state.
    kinds: list[tuple[str, dict[str, Any]]] = [
        (_("Running"), {"state__exact": "running"}),
        (_("Queued"), {"state__exact": "queued"}),
        (_("Blocked"), {"state__exact": "blocked"}),
        (_("Waiting"), {"state__exact": "waiting"}),
        (_("Waiting for a retry"), {"state__exact": "scheduled", "attempts__gt": 0}),
    ]
    for label, filters in kinds:
        # Many projects have no job that ever waits.
        if (count := jobs.filter(**filters).count()) or filters["state__exact"] != "waiting":
            yield Tile(label, number(count), link(**filters))


def of_replays(items: QuerySet[ReplayItem], now: datetime, link: Link) -> Tile:
    since = now - timedelta(days=7)
    succeeded, ended = figures.replay_outcomes(items, since)
    note = ngettext(
        "%(part)s of %(total)s job in 7 days", "%(part)s of %(total)s jobs in 7 days", ended
    ) % {"part": number(succeeded), "total": number(ended)}
    # Rounded down, so that 100 means all.
    rate = _("%(share)s%%") % {"share": 100 * succeeded // ended} if ended else _NOTHING
    note = note if ended else _("none in 7 days")
    return Tile(_("Replay success rate"), rate, link(created_at__gte=since), note)
