"""The site's side of a run: it enqueues, and a person deals with the dead letters."""

import time
from contextlib import suppress

from django.db import Error, connection, transaction
from django.db.models import Q

from django_deadletter import enqueue_many
from django_deadletter.models import DeadLetter, Replay
from django_deadletter.services import dismissing, exceptions
from django_deadletter.services.replay import controls, starting
from django_deadletter.services.settle import effects_in_doubt, renames
from django_deadletter.services.verdicts import Cause
from django_deadletter.store.db import is_outage

from . import tasks

_LONGEST_OUTAGE = 120
_POISON = [task.module_path for task in (tasks.hangs, tasks.kills_child)]
# A person tries these once more, but for the one that takes workers down.
_LOST_CAUSE = (
    Q(task=tasks.kills_worker.module_path)
    | Q(category="key_conflict")
    | (Q(job__replays__gt=0) & (Q(reason="hopeless") | Q(task__in=_POISON)))
)


def despite_outages(work, *args):
    deadline = time.monotonic() + _LONGEST_OUTAGE
    while True:
        try:
            return work(*args)
        except Error as error:
            if not is_outage(error) or time.monotonic() > deadline:
                raise
            connection.close()
            time.sleep(0.1)


def enqueue(number, items):
    """Exactly once, also when the answer to its commit is lost. Returns each job id's item."""
    enqueued = {}

    def once():
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("INSERT INTO chaos.batch VALUES (%s) ON CONFLICT DO NOTHING", [number])
            if not cursor.rowcount:
                return
            enqueued.clear()
            for name in dict.fromkeys(item.task for item in items):
                some = [item for item in items if item.task == name]
                calls = [dict(zip(item._fields[1:], item[1:], strict=True)) for item in some]
                ids = enqueue_many(getattr(tasks, name), calls)
                enqueued.update(zip(map(int, ids), some, strict=True))

    despite_outages(once)
    return enqueued


def attend(user, books, dice):
    """One round of a person on call, through the services that the admin uses."""
    signed = {"user": user, "reason": "chaos"}
    letters = DeadLetter.objects.filter(state="open")
    _settle(letters, books, signed)
    for question in renames.preview(letters):
        renames.answer(question.plan.selection, question.new, same_as=question.gone[0], **signed)
    if lost_causes := dismissing.preview(letters.filter(_LOST_CAUSE)).selection:
        dismissing.dismiss(lost_causes, **signed)

    plan = starting.preview(letters.exclude(_LOST_CAUSE))
    if overtaken := plan.by_cause.get(Cause.KEY_SUCCEEDED):
        dismissing.dismiss({verdict.letter: verdict.revision for verdict in overtaken}, **signed)
    # One by itself, which is released at once, and the rest in bulk.
    chosen = list(plan.selection.items())
    for selection in filter(None, [chosen[:1], chosen[1:]]):
        starting.replay(dict(selection), force=True, now=True, **signed)

    for replay in Replay.objects.filter(finished_at=None):
        if replay.state in ("halted", "paused") or dice.random() < 0.1:
            move = "pause" if replay.state == "running" else "resume"
            with suppress(exceptions.Refused):  # It has moved on meanwhile.
                controls.apply(replay.pk, dice.choice([move, move, "cancel"]), **signed)


def _settle(letters, books, signed):
    for doubt in effects_in_doubt.preview(letters):
        for verdict, _, effect in effects_in_doubt.evidence(doubt.plan.ready):
            selection = {verdict.letter: verdict.revision}
            effects_in_doubt.settle(
                selection, doubt.name, happened=books.happened(effect.key), **signed
            )
