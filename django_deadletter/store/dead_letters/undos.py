"""The writes behind an undo. They run in the caller's transaction."""

from collections.abc import Collection, Mapping
from itertools import pairwise

from django.db.models import QuerySet
from django.db.models.functions import Now

from ...models import DeadLetter, Effect, Job, Key
from .. import key_uses, transitions
from ..sets import id_set


def lock_keys(letters: QuerySet[DeadLetter]) -> None:
    """Keep other jobs with these dead letters' keys at the gate, and other undos out."""
    list(_keys(letters).order_by("pk").select_for_update(no_key=True).values_list("pk"))


def start(jobs: Mapping[int, int]) -> None:
    """Mark effects with their new undo jobs, and let each job wait for the one before it."""
    for effect_id, job_id in jobs.items():
        # The mark is kept for as long as an effect that has just happened.
        Effect.objects.filter(pk=effect_id).update(undo_job=job_id, state_changed_at=Now())
    line = [{"id": job_id, "other": before} for before, job_id in pairwise(jobs.values())]
    transitions.apply(transitions.WAIT_IN_LINE, line)


def leave_line(job_ids: Collection[int]) -> None:
    """Let whoever waits for these undo jobs, which are being cancelled, wait for the one before."""
    in_line = Job.objects.filter(waits_for__isnull=False, waits_in=None)
    leaving = in_line.filter(pk__in=id_set(job_ids)).order_by("-pk")
    for job_id, before in leaving.values_list("pk", "waits_for"):
        in_line.filter(waits_for=job_id).update(waits_for=before)


def mark_keys(letters: QuerySet[DeadLetter]) -> None:
    """Make later jobs with these dead letters' keys read the journal before their handlers run."""
    _keys(letters).filter(arguments="").update(arguments=key_uses.UNKNOWN)


def _keys(letters: QuerySet[DeadLetter]) -> QuerySet[Key]:
    return Key.objects.filter(digest__in=letters.order_by().values("key_digest"))
