"""Index by task what is pruned by task."""

from django.db import migrations, models

from ._operations import AddIndexWithoutLock, RemoveIndexWithoutLock


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_deadletter", "0017_task_retention")]

    operations = [
        AddIndexWithoutLock(
            model_name="deadletter",
            index=models.Index(
                condition=models.Q(("state__in", ["resolved", "dismissed"])),
                fields=["task", "state_changed_at"],
                name="deadletter_closed_by_task",
            ),
        ),
        AddIndexWithoutLock(
            model_name="effect",
            index=models.Index(
                condition=models.Q(("starts__gte", 0)),
                fields=["task", "state_changed_at"],
                name="deadletter_effect_age_by_task",
            ),
        ),
        AddIndexWithoutLock(
            model_name="job",
            index=models.Index(
                condition=models.Q(
                    ("replays", 0), ("state__in", ["succeeded", "skipped", "cancelled"])
                ),
                fields=["task", "finished_at"],
                name="deadletter_job_ended_by_task",
            ),
        ),
        AddIndexWithoutLock(
            model_name="key",
            index=models.Index(
                condition=models.Q(("kind__in", ["idempotency", "ordering", "limit"])),
                fields=["task", "used_at"],
                name="deadletter_key_age_by_task",
            ),
        ),
        RemoveIndexWithoutLock(
            model_name="deadletter",
            name="deadletter_letter_closed",
        ),
        RemoveIndexWithoutLock(
            model_name="effect",
            name="deadletter_effect_age",
        ),
        RemoveIndexWithoutLock(
            model_name="job",
            name="deadletter_job_ended",
        ),
        RemoveIndexWithoutLock(
            model_name="key",
            name="deadletter_key_age",
        ),
    ]
