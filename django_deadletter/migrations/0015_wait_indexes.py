"""Index waiting jobs and waiting entries."""

from django.db import migrations, models

from ._operations import AddIndexWithoutLock


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_deadletter", "0014_waits")]

    operations = [
        AddIndexWithoutLock(
            model_name="effect",
            index=models.Index(
                condition=models.Q(("state", "waiting")),
                fields=["event"],
                name="deadletter_effect_waiting",
            ),
        ),
        AddIndexWithoutLock(
            model_name="effect",
            index=models.Index(
                condition=models.Q(("has_dead_job", True), ("state", "started"), _connector="OR"),
                fields=["owner", "task", "name", "kind", "state", "starts", "id"],
                name="deadletter_effect_dead",
            ),
        ),
        AddIndexWithoutLock(
            model_name="job",
            index=models.Index(
                condition=models.Q(("state", "waiting")),
                fields=["run_at"],
                name="deadletter_job_waiting",
            ),
        ),
        AddIndexWithoutLock(
            model_name="job",
            index=models.Index(
                condition=models.Q(("waits_for__isnull", False)),
                fields=["waits_for"],
                name="deadletter_job_waits_for",
            ),
        ),
    ]
