"""Widen the index of waiting jobs, so that counting them reads no row."""

from django.db import migrations, models

from ._operations import AddIndexWithoutLock, RemoveIndexWithoutLock


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_deadletter", "0019_named_schedules")]

    operations = [
        RemoveIndexWithoutLock(model_name="job", name="deadletter_job_waiting"),
        AddIndexWithoutLock(
            model_name="job",
            index=models.Index(
                condition=models.Q(("state", "waiting")),
                fields=["run_at", "is_brokered", "queue", "task", "state_changed_at"],
                name="deadletter_job_waiting",
            ),
        ),
    ]
