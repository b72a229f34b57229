"""The writes behind an edit, and behind the rest of a dead letter's casework."""

from collections.abc import Collection, Sequence

from django.db.models import F
from django.db.models.functions import Now

from ...models import DeadLetter, Job, Tag
from ...models.deadletter import CLOSED
from .. import counters, journals
from . import replays


def lock_closed(letter_ids: Collection[int]) -> None:
    closed = replays.letters(letter_ids).filter(state__in=CLOSED).order_by("pk")
    list(closed.select_for_update(no_key=True).values_list("pk"))


def assign(letter_id: int, owner: str) -> str:
    """Set the owner and return the previous one. Previews stay fresh, as none depends on it."""
    letter = DeadLetter.objects.filter(pk=letter_id)
    before = letter.select_for_update(no_key=True).values_list("owner", flat=True).get()
    letter.update(owner=owner)
    return before


def set_run(letter: DeadLetter, queue: str, overrides: str) -> None:
    """Set the queue and the policy overrides with which a dead letter's job is replayed."""
    if queue != letter.queue:
        counters.add({("finished", letter.queue, "dead"): -1, ("finished", queue, "dead"): 1})
    Job.objects.filter(pk=letter.job_id).update(queue=queue, overrides=overrides)
    DeadLetter.objects.filter(pk=letter.pk).update(queue=queue, revision=F("revision") + 1)


def set_arguments(
    letter: DeadLetter,
    payload: str,
    secrets: str,
    version: int,
    tags: Sequence[str],
    names: Collection[str],
) -> None:
    """Replace a dead job's arguments and tags. `names` are its task's in the running code."""
    job = Job.objects.filter(pk=letter.job_id)
    original = {f"original_{name}": F(name) for name in ("payload", "secrets", "version")}
    job.filter(original_payload="").update(**original)
    job.update(payload=payload, secrets=secrets, version=version)
    # A provider refuses a key that it has seen with other parameters.
    journals.of_job(job.only("task", "key_digest", "key_scope").get(), names).update(
        renews_key=True
    )
    Tag.objects.filter(job_id=letter.job_id).delete()
    Tag.objects.bulk_create(Tag(job_id=letter.job_id, name=name) for name in tags)
    DeadLetter.objects.filter(pk=letter.pk).update(edited_at=Now(), revision=F("revision") + 1)
