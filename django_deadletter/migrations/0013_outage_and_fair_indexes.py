"""Index fair jobs, expiring jobs and failing tasks."""

from django.db import migrations, models

from ._operations import AddIndexWithoutLock


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_deadletter", "0012_outages_and_fairness")]

    operations = [
        AddIndexWithoutLock(
            model_name="job",
            index=models.Index(
                condition=models.Q(("fair_digest__isnull", False), ("state", "queued")),
                fields=["is_brokered", "queue", "priority", "fair_digest", "id"],
                name="deadletter_job_fair_queued",
            ),
        ),
        AddIndexWithoutLock(
            model_name="job",
            index=models.Index(
                condition=models.Q(("fair_digest__isnull", False), ("state", "blocked")),
                fields=["blocked_on", "priority", "fair_digest", "id"],
                name="deadletter_job_fair_blocked",
            ),
        ),
        AddIndexWithoutLock(
            model_name="job",
            index=models.Index(
                condition=models.Q(("expires_at__isnull", False), ("state", "blocked")),
                fields=["blocked_on", "expires_at"],
                name="deadletter_job_expiring",
            ),
        ),
        AddIndexWithoutLock(
            model_name="key",
            index=models.Index(
                condition=models.Q(("failures__gt", 0), ("kind", "outage")),
                fields=["task"],
                name="deadletter_key_failing",
            ),
        ),
    ]
